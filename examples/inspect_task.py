"""An Inspect task whose sandbox is a run of Shepherd's: `inspect eval examples/inspect_task.py`.

The model is scripted, so this needs no key. Run as a script, it also forks the sample afterwards.
"""

import tempfile

from inspect_ai import Task, eval, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

import shepherd as sp


def scripted(messages, tools, tool_choice, config):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "grep -c ERROR events.log | tee count"})
    output.usage = ModelUsage()
    return output


@task
def count_errors():
    return Task(
        dataset=[Sample("How many errors are in events.log?", target="2", files={"events.log": "ERROR a\nok\nERROR b\n"})],
        solver=[use_tools(bash()), generate()],
        scorer=includes(),
        sandbox="shepherd",
        model=get_model("mockllm/model", custom_outputs=scripted),
    )


if __name__ == "__main__":
    from contextlib import chdir

    with tempfile.TemporaryDirectory() as root, chdir(root):
        (log,) = eval(count_errors(), display="none")
        assert log.results.scores[0].metrics["accuracy"].value == 1
        with sp.workspace(root) as ws:
            (run,) = ws.runs()
            print(f"A fork of {run.name} finds the count:", run.fork().sh("cat count").stdout)
