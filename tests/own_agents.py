"""Agents as people write them with the vendors' SDKs. Nothing in a loop knows of Shepherd but its tool."""

import json

import shepherd as sp

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}


@sp.task
def chat(repo: sp.GitRepo, prompt: str, model: str = "scripted", stream: bool = False) -> str:
    import openai

    client, messages = openai.OpenAI(), [{"role": "user", "content": prompt}]
    asked = {
        "model": model,
        "messages": messages,
        "tools": [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}],
    }
    while True:
        if stream:
            with client.chat.completions.with_streaming_response.create(**asked, stream=True) as response:
                state = openai.lib.streaming.chat.ChatCompletionStreamState()
                for chunk in response.parse():
                    state.handle_chunk(chunk)
                message = state.get_final_completion().choices[0].message
        else:
            message = client.chat.completions.create(**asked, temperature=0).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            messages.append(
                {"role": "tool", "tool_call_id": call.id, "content": repo.sh(**json.loads(call.function.arguments)).stdout}
            )


@sp.task
def responses(repo: sp.GitRepo, prompt: str, model: str = "scripted", stream: bool = False) -> str:
    import openai

    client, items = openai.OpenAI(), [{"role": "user", "content": prompt}]
    asked = {"model": model, "input": items, "tools": [{"type": "function", "name": "bash", "parameters": SCHEMA}]}
    while True:
        if stream:
            with client.responses.stream(**asked) as events:
                response = events.get_final_response()
        else:
            response = client.responses.create(**asked, temperature=0)
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        items += response.output
        for call in calls:
            items.append(
                {
                    "type": "function_call_output",
                    "call_id": call.call_id,
                    "output": repo.sh(**json.loads(call.arguments)).stdout,
                }
            )


@sp.task
def messages(repo: sp.GitRepo, prompt: str, model: str = "scripted", stream: bool = False) -> str:
    import anthropic

    client, turns = anthropic.Anthropic(), [{"role": "user", "content": prompt}]
    asked = {"model": model, "messages": turns, "max_tokens": 200, "tools": [{"name": "bash", "input_schema": SCHEMA}]}
    while True:
        if stream:
            with client.beta.messages.stream(**asked, betas=["some-feature"]) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**asked)
        if not (calls := [block for block in message.content if block.type == "tool_use"]):
            return message.content[-1].text
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": repo.sh(**call.input).stdout} for call in calls
        ]
        turns += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


@sp.task
async def pydantic(repo: sp.GitRepo, prompt: str, model: str = "scripted", stream: bool = False) -> str:
    from pydantic_ai import Agent

    agent = Agent(f"anthropic:{model}" if stream else f"openai-chat:{model}")

    @agent.tool_plain
    def bash(command: str) -> str:
        return repo.sh(command).stdout

    if not stream:
        return (await agent.run(prompt)).output
    async with agent.run_stream(prompt) as result:
        return await result.get_output()
