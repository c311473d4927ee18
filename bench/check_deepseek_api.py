"""Holds a DeepSeek V4 file against answers recorded from DeepSeek's own API.

    python bench/check_deepseek_api.py MODEL.gguf FOLDER [--count-only] [FLAGS FOR winnow run]

Each JSON file in FOLDER is one request, greedy and without thinking, in the form of ds4's test vectors:
request.messages, request.max_tokens, usage.prompt_tokens, and steps[].token.bytes. The prompt must have as many tokens
as the API counted, and the greedy reply must have the same bytes. Exits with status 1 if any case differs.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path


def call(arguments: argparse.Namespace, command: str, text: str, *flags: str) -> tuple[str, str]:
    line = [arguments.winnow, command, "-m", arguments.model, "-f", "-", *flags]
    run = subprocess.run(line, input=text.encode(), capture_output=True, check=False)
    if run.returncode:
        sys.exit(run.stderr.decode(errors="replace").strip())
    return run.stdout.decode(), run.stderr.decode(errors="replace")


def faults(arguments: argparse.Namespace, flags: list[str], case: dict) -> list[str]:
    request, found = case["request"], []
    if [message["role"] for message in request["messages"]] != ["user"] or request["thinking"]["type"] != "disabled":
        return ["is not one user message without thinking"]
    prompt = request["messages"][0]["content"]
    if arguments.count_only:
        whole = f"<｜begin▁of▁sentence｜><｜User｜>{prompt}<｜Assistant｜></think>"
        count = int(call(arguments, "tokenize", whole, "--count")[0])
    else:
        greedy = ["--think", "off", "--temp", "0", "--repeat-penalty", "1", "-n", str(request["max_tokens"])]
        reply, log = call(arguments, "run", prompt, *greedy, *flags)
        count = int(re.findall(r"^prefill: (\d+)", log, re.MULTILINE)[-1])
        wanted = b"".join(bytes(step["token"]["bytes"]) for step in case["steps"]).decode(errors="replace")
        if reply.removesuffix("\n") != wanted.removesuffix("\n"):  # `run` ends its last line
            found.append(f"the reply is {reply!r}, not {wanted!r}")
    if count != case["usage"]["prompt_tokens"]:
        found.append(f"the prompt has {count} tokens, not {case['usage']['prompt_tokens']}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count-only", action="store_true", help="check only the prompts' tokens; reads no weights")
    parser.add_argument("--winnow", type=Path, default=Path(__file__).resolve().parents[1] / "build" / "winnow")
    arguments, flags = parser.parse_known_args()
    paths = sorted(arguments.folder.glob("*.json"))
    if not paths:
        parser.error(f"{arguments.folder} has no JSON files")

    failures = 0
    for path in paths:
        try:
            found = faults(arguments, flags, json.loads(path.read_bytes()))
        except (KeyError, TypeError, ValueError) as error:
            found = [f"is no recorded request ({error!r})"]
        print(f"{path.stem}: {'; '.join(found) or 'ok'}", flush=True)
        failures += bool(found)
    print(f"{len(paths) - failures} of {len(paths)} agree" + (" in their counts" if arguments.count_only else ""))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
