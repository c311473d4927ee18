"""Times the grammar: compiling a hundred tools, and the mask before each token of calls such as agents make.

Times are of the processor, on one thread. Each reply is new, so none starts with another's masks. No weights are read.
It runs `reply_driver`, which `make test` builds beside the program.
"""

import json
import statistics
import sys
from pathlib import Path

from measuring import Report, program_arguments, run_program

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "e2e"))

from replies import DEEPSEEK, QWEN, Family, run_replies, tool  # noqa: E402

STRING = {"type": "string", "description": "What it says. " * 10}
COUNT = {"type": "integer", "minimum": 0, "maximum": 2**53 - 1}
TASK = {
    "type": "object",
    "properties": {"content": STRING, "status": {"enum": ["pending", "in_progress", "completed"]}, "rank": COUNT},
    "required": ["content", "status"],
    "additionalProperties": False,
}
TASKS = [{"content": f'Look at "part {rank}" again', "status": "pending", "rank": 17 * rank} for rank in range(6)]


def hundred_tools() -> list[dict]:
    tasks, short = {"type": "array", "items": TASK}, STRING | {"maxLength": 60}
    tools = [tool("Write", path=STRING, content=STRING), tool("Read", path=STRING, offset=COUNT, limit=COUNT)]
    tools += [tool("Plan", tasks=tasks), tool("Label", title=short, labels={"type": "array", "items": short})]
    others = {
        f"option_{number}": [STRING, COUNT, {"type": ["string", "null"]}, tasks][number % 4] for number in range(8)
    }
    return tools + [tool(f"mcp__service__action_{number}", **others) for number in range(96)]


def workloads(family: Family) -> dict[str, dict]:
    labels = {"title": "Fix the parser's handling of quotes", "labels": ["bug", "good first issue", "日本語"]}
    calls = {
        "a short call": ("Read", {"path": "/home/me/project/src/main.c", "offset": 120, "limit": 40}),
        "a file written": ("Write", {"path": "chat.c", "content": (ROOT / "examples" / "chat.c").read_text()}),
        "nested JSON": ("Plan", {"tasks": TASKS}),
        "strings of bounded length": ("Label", labels),
    }
    tools = hundred_tools()
    requests = {name: {"tools": tools, "script": [family.calls(call), family.end]} for name, call in calls.items()}
    response = [json.dumps({"tasks": TASKS}, indent=2), family.end]
    requests["a response with a schema"] = {"schema": {"properties": {"tasks": {"items": TASK}}}, "script": response}
    requests["any JSON object"] = {"any_json": True, "script": response}
    strings = {"anyOf": [STRING | {"maxLength": 45 + number} for number in range(256)]}
    return requests | {"256 strings at once": {"schema": strings, "script": [json.dumps('Say "hi"\n' * 4), family.end]}}


def main() -> None:
    parser = program_arguments(__doc__)
    parser.add_argument("model", nargs="?", default="synth:qwen3.8:q2_0", help="it needs only its vocabulary")
    parser.add_argument("--deepseek", action="store_true", help="the model is a DeepSeek, not a Qwen")
    parser.add_argument("--runs", type=int, default=10)
    report = Report(parser)
    options = report.options
    driver = options.winnow.with_name("reply_driver")
    indexed = run_program(driver, options.model).stderr.splitlines()[-1]
    report.add(indexed, index_ms=float(indexed.split()[-2]))

    requests = workloads(DEEPSEEK if options.deepseek else QWEN)
    replies = run_replies(driver, options.model, [*requests.values()] * options.runs)
    report.say(f"{'':28}{'masks':>6}{'mean ms':>10}{'99% ms':>10}{'compile ms':>12}")
    for index, name in enumerate(requests):
        runs = replies[index :: len(requests)]
        if any(run.stop not in ("end", "tool_calls") for run in runs):
            sys.exit(f"{name}: the reply did not finish: {runs[0].error or 'a token was barred'}")
        masks = sorted(seconds * 1e3 for run in runs for seconds in run.fields["mask_seconds"])
        compiling = statistics.median(run.fields["compile_seconds"] for run in runs) * 1e3
        mean, slow = statistics.mean(masks), masks[len(masks) * 99 // 100]
        text = f"{name:28}{len(masks) // len(runs):6}{mean:10.3f}{slow:10.3f}{compiling:12.2f}"
        report.add(text, reply=name, mean_ms=mean, slow_ms=slow, compile_ms=compiling)


if __name__ == "__main__":
    main()
