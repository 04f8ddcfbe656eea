"""The exact tokens of an exchange, for training: `prompt_token_ids`, `token_ids` and `logprobs`."""

from collections.abc import Callable

from shepherd.errors import ShepherdError
from shepherd.models import wire
from shepherd.models.wire import Json


def exact(request: Json, response: Json, post: Callable[[str, Json], Json]) -> Json:
    """If the ids do not add up to the server's own counts, there is only `tokens_missing`, which says so."""
    choice = response["choices"][0]
    scored = (choice.get("logprobs") or {}).get("content") or []
    logprobs = [entry["logprob"] for entry in scored]
    prompt = response.get("prompt_token_ids") or choice.get("prompt_token_ids")
    if triples := (choice.get("meta_info") or {}).get("output_token_logprobs"):  # SGLang
        sampled, logprobs = [triple[1] for triple in triples], [triple[0] for triple in triples]
    elif "timings" in response:  # llama.cpp sends no prompt, but renders and splits one as it did for the request.
        sampled = [entry["id"] for entry in scored]
        text = post("/apply-template", request)["prompt"]
        prompt = post("/tokenize", {"model": request["model"], "content": text, "add_special": True})["tokens"]
    else:  # vLLM
        sampled = choice.get("token_ids")
    if not prompt or sampled is None:
        raise ShepherdError("The server gave no token ids.", "The setting `tokens` needs llama.cpp, vLLM or SGLang.")
    counted = [wire.count(response, "usage", key) for key in ("prompt_tokens", "completion_tokens", "completion_tokens")]
    if (given := [len(prompt), len(sampled), len(logprobs)]) != counted:
        return {"tokens_missing": f"the server counted {counted} prompt ids, sampled ids and logprobs, but gave {given}"}
    found = {"prompt_token_ids": prompt, "token_ids": sampled, "logprobs": logprobs}
    if request.get("top_logprobs"):
        found["top_logprobs"] = [[other["logprob"] for other in entry["top_logprobs"]] for entry in scored]
    return found
