#!/usr/bin/env python3
"""Plays a coding agent's day against `winnow serve`, and counts the tokens that the server reads more than once.

    bench/agent_trace.py synth:qwen3.8-tiny:q2_0

The main conversation has a system prompt of 20K tokens and grows past 100K in 50 turns. Between them come sub-agents,
title requests, edits of earlier messages and one restart. The client writes arguments anew, changes white space, and
mostly leaves the reasoning out. Since tokens are counted and not timed, a tiny model will do.

A perfect cache would read each request from the first token that no earlier request or reply shares with it. Where that
is inside a message, it is found by counting the conversation cut there, which errs by a few tokens against the server.
The exit status is 1 if the server reads more than 1.1 times that, or more than 2,048 unchanged tokens after an edit.
"""

import copy
import shlex
import sys
import tempfile
from dataclasses import dataclass, field

from measuring import Report, common_arguments
from served import Server, Writer

MOST_RATIO = 1.1
MOST_UNCHANGED = 2048
RECENT = 8192  # tokens

# Its arguments are bounded, so that a model with random weights finishes its calls.
TOOL = {
    "name": "read",
    "description": "Reads part of a file.",
    "input_schema": {
        "type": "object",
        "properties": {"path": {"enum": ["src/main.c", "src/parse.c", "README.md"]}, "page": {"enum": [1, 2, 3]}},
        "required": ["path", "page"],
    },
}


@dataclass
class Agent:
    system: str
    seen: int = 0  # tokens at the start of its next request that the server has read before
    messages: list[dict] = field(default_factory=list)

    def request(self, messages: list[dict] | None = None) -> dict:
        thinking = {"type": "enabled", "budget_tokens": 64}
        return {"system": self.system, "tools": [TOOL], "thinking": thinking, "messages": messages or self.messages}


def user(text: str, call: str | None = None) -> dict:
    block = {"type": "tool_result", "tool_use_id": call, "content": text} if call else {"type": "text", "text": text}
    return {"role": "user", "content": [block]}


def text_of(message: dict) -> str:
    (block,) = message["content"]
    return block.get("text") or block["content"]


def with_text(message: dict, text: str) -> dict:
    return user(text, message["content"][0].get("tool_use_id"))


def as_a_client_returns_it(blocks: list[dict], keeps_thought: bool) -> dict:
    content = [copy.copy(block) for block in blocks if keeps_thought or block["type"] != "thinking"]
    for block in content:
        if block["type"] == "tool_use":
            block["input"] = dict(reversed(block["input"].items()))
        elif block["type"] == "text":
            block["text"] = block["text"].strip(" \n") + "\n"
    return {"role": "assistant", "content": content or [{"type": "text", "text": "(no content)"}]}


class Trace:
    def __init__(self, server: Server) -> None:
        self.server, self.write = server, Writer(server, 7)
        self.requests = self.read = self.perfect = self.sent = 0
        self.unchanged: list[int] = []  # read again after each edit
        self.systems: set[str] = set()

    def ask(self, body: dict) -> tuple[dict, int, int]:
        """The answer, the prompt's tokens, and how many of them were cached."""
        self.requests += 1
        answer = self.server.post("/v1/messages", {"model": "winnow", "seed": self.requests, **body})
        cached = answer["usage"]["cache_read_input_tokens"]
        return answer, cached + answer["usage"]["input_tokens"], cached

    def begin(self, system: str, question: str) -> Agent:
        agent = Agent(system, messages=[user(question)])
        if system in self.systems:
            agent.seen = self.server.count(agent.request([user(".")]))
        self.systems.add(system)
        return agent

    def take_turn(self, agent: Agent, calls: bool, next_tokens: float) -> int:
        """Gets a reply and adds what follows it. Returns how many tokens were read again."""
        choice = {"type": "any", "disable_parallel_tool_use": True} if calls else {"type": "none"}
        answer, prompt, cached = self.ask(
            agent.request() | {"tool_choice": choice, "max_tokens": 600 if calls else 160}
        )
        again = min(agent.seen, prompt) - cached
        self.sent += prompt
        self.read += prompt - cached
        self.perfect += max(prompt - max(agent.seen, cached), 0)
        agent.seen = prompt + answer["usage"]["output_tokens"] - 1  # the last token is never fed to the model
        call = next((block["id"] for block in answer["content"] if block["type"] == "tool_use"), None)
        agent.messages.append(as_a_client_returns_it(answer["content"], keeps_thought=self.requests % 4 == 0))
        agent.messages.append(user(self.write(next_tokens), call))
        return again

    def place(self, agent: Agent, distance: int) -> tuple[int, int, int]:
        """A place in a user's message or a result, at most `distance` tokens before the end of what the server has
        seen: the message, the character, and the tokens before it."""
        for index in range(len(agent.messages) - 3, -1, -2):
            message, before = agent.messages[index], agent.messages[:index]
            text = text_of(message)
            start, end = (self.server.count(agent.request([*before, with_text(message, t)])) for t in (".", text))
            if start <= agent.seen - distance or index == 0:
                share = min(max((agent.seen - distance - start) / (end - start), 0), 1)
                cut = max(round(share * len(text)), 1)
                return index, cut, self.server.count(agent.request([*before, with_text(message, text[:cut])]))
        raise ValueError("there is no turn to edit")

    def edit(self, agent: Agent, distance: int) -> None:
        index, cut, agent.seen = self.place(agent, distance)
        text = text_of(agent.messages[index])
        agent.messages[index] = with_text(agent.messages[index], f"{text[:cut]}(edited){text[cut:]}")

    def probe(self, agent: Agent, distance: int) -> None:
        """Ends the conversation early with a change, outside the trace's count."""
        index, cut, unchanged = self.place(agent, distance)
        changed = with_text(agent.messages[index], text_of(agent.messages[index])[:cut] + "(probe)")
        _, _, cached = self.ask(agent.request([*agent.messages[:index], changed]) | {"max_tokens": 1})
        self.unchanged.append(max(unchanged - cached, 0))

    def play(self, turns: int, system_tokens: int, probes: int) -> int:
        """Returns the length of the main conversation."""
        chance = self.write.random
        main = self.begin(self.write(system_tokens), self.write(300))
        helper_system, title_system = self.write(system_tokens * 0.3), self.write(200)
        for turn in range(1, turns + 1):
            edits = turn % 7 == 0
            if edits:
                self.edit(main, chance.randrange(200, RECENT - 200))
            again = self.take_turn(main, calls=turn % 5 != 0, next_tokens=chance.choice([200, 500, 1000, 2500, 4500]))
            if edits:
                self.unchanged.append(max(again, 0))
            if turn % 5 == 1:
                self.take_turn(self.begin(title_system, self.write(300)), calls=False, next_tokens=1)
            if turn % 8 == 3:
                helper = self.begin(helper_system, self.write(200))
                for _ in range(3):
                    self.take_turn(helper, calls=True, next_tokens=600)
            if turn == turns * 3 // 5:
                self.server.restart()
        for distance in range(RECENT // probes, RECENT + 1, RECENT // probes):
            self.probe(main, distance)
        return main.seen


def main() -> None:
    parser = common_arguments(__doc__)
    parser.add_argument("--turns", type=int, default=50)
    parser.add_argument("--system", type=int, default=20000, help="tokens of the system prompt")
    parser.add_argument("--probes", type=int, default=13, help="changes spread over the last 8K tokens, at the end")
    report = Report(parser)
    options = report.options
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(options.winnow, options.model, ["--cache-dir", folder, *shlex.split(options.flags)]) as server,
    ):
        trace = Trace(server)
        length = trace.play(options.turns, options.system, options.probes)
    ratio, worst = trace.read / trace.perfect, max(trace.unchanged)
    sent = f"{trace.sent:,} prompt tokens were sent, and the main conversation reached {length:,}"
    report.add(sent, sent=trace.sent, length=length)
    read = f"{trace.read:,} were read: {ratio:.3f} times a perfect cache's {trace.perfect:,}"
    report.judge(read, f"{MOST_RATIO}", ratio <= MOST_RATIO, read=trace.read, perfect=trace.perfect)
    again = f"{len(trace.unchanged)} changes had up to {worst:,} unchanged tokens read"
    report.judge(again, f"{MOST_UNCHANGED:,}", worst <= MOST_UNCHANGED, unchanged=worst)
    sys.exit(report.status)


if __name__ == "__main__":
    main()
