"""The chat renderers against Jinja2 on the models' own templates."""

import json
import os
import random
from pathlib import Path

import jinja2.sandbox
import pytest
from vocabularies import (
    CHATML,
    FRAGMENTS,
    MARKERS,
    drive,
    hub_file,
    metadata,
    oracle,
    plain_ids,
    random_text,
    write_gguf,
)

EFFORTS = {"low": "low", "medium": "medium", "high": "xhigh"}
NUMBERS = [0, -7, 2**63, 1.0, -0.0, 0.1, 1e15, 1e16, 1e-4, 1.5e-5, 123456.789, 5e-324, 1.7976931348623157e308]


def write_model(folder, architecture, source):
    keys = metadata(oracle("qwen35"), "qwen35") | {"tokenizer.chat_template": source}
    return write_gguf(folder / "model.gguf", keys, architecture)


def compile_template(source):
    """As transformers does."""

    def raise_exception(message):
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    return environment.from_string(source)


def render(template, request):
    options = {key: value for key, value in request.items() if key != "think"}
    if "think" in request:
        options["enable_thinking"] = request["think"] != "off"
        options["reasoning_effort"] = EFFORTS.get(request["think"])
    try:
        return template.render(add_generation_prompt=True, **options)
    except jinja2.TemplateError:
        return None


def random_value(rng, depth=0):
    kind = rng.randrange(6 if depth < 2 else 4)
    if kind == 4:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 5:
        return random_object(rng, depth + 1)
    return [random_text(rng), rng.choice([True, False, None]), rng.choice(NUMBERS), rng.expovariate(0.01)][kind]


def random_object(rng, depth=0):
    return {key: random_value(rng, depth) for key in rng.sample(["z", "a", "path/\u00e9", 'q"'], rng.randrange(4))}


def random_message(rng, role, fragments, tools):
    message = {"role": role, "content": random_text(rng, 6, fragments)}
    if role == "user" and "<tool_response>" in fragments and rng.random() < 0.2:
        message["content"] = f" <tool_response>{message['content']}</tool_response>"
    if role == "assistant" and rng.random() < 0.6:
        message["reasoning_content"] = random_text(rng, 6, fragments)
    if role == "assistant" and tools:
        calls = [{"name": f"tool_{index}", "arguments": random_object(rng)} for index in range(rng.randrange(3))]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def random_request(rng, fragments, tools):
    roles = ["system"] * rng.choice([0, 0, 0, 1, 1, 1, 1, 2])
    roles += rng.choices(["user", "assistant", "tool"], [3, 2, 1], k=rng.randint(1, 7))
    request = {"messages": [random_message(rng, role, fragments, tools) for role in roles]}
    functions = [{"name": "f", "parameters": random_object(rng)} for _ in range(rng.randrange(3) * tools)]
    options = {
        "tools": [{"type": "function", "function": function} for function in functions],
        "think": rng.choice(["off", *EFFORTS]),
        "preserve_thinking": rng.random() < 0.5,
    }
    return request | {key: value for key, value in options.items() if rng.random() < 0.6}


def assert_exact(winnow, folder, architecture, source, tools=True, count=300):
    """Half the requests have markers in their messages. For the others the ids too must be those of the whole text."""
    rng, template, tokenizer = random.Random(3), compile_template(source), oracle("qwen35")
    with_markers = FRAGMENTS + [*MARKERS, "\n"] * 6
    requests = [random_request(rng, with_markers if index % 2 else FRAGMENTS, tools) for index in range(count)]
    replies = drive(winnow, write_model(folder, architecture, source), requests)
    assert sum("error" in reply for reply in replies) < count / 2
    for index, (request, reply) in enumerate(zip(requests, replies, strict=True)):
        expected = render(template, request)
        assert (None if "error" in reply else reply["text"]) == expected, (request, reply.get("error"))
        if expected is not None and index % 2 == 0:
            assert reply["ids"] == tokenizer.encode(expected).ids
            start = tokenizer.token_to_id("<|im_start|>")
            assert reply["boundaries"] == [at for at, token in enumerate(reply["ids"]) if token == start]


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.unsloth.jinja"])
def test_qwen38_is_exact(winnow, shared, tmp_path, name):
    assert_exact(winnow, tmp_path, "qwen4exp", (shared / "models/qwen3.8-flash-next" / name).read_text())


def test_the_siblings_are_exact(winnow, tmp_path):
    folder = os.environ.get("WINNOW_QWEN_TEMPLATES")
    if not folder:
        pytest.skip("$WINNOW_QWEN_TEMPLATES names no folder with the .jinja templates of Qwen3.5 or 3.6")
    paths = sorted(Path(folder).glob("*.jinja"))
    assert paths
    for path in paths:
        assert_exact(winnow, tmp_path, "qwen35", path.read_text())


def test_smollm2_is_exact(winnow, tmp_path):
    config = Path(hub_file("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_config.json"))
    assert_exact(winnow, tmp_path, "llama", json.loads(config.read_text())["chat_template"], tools=False)


def test_plain_chatml_is_exact(winnow, tmp_path):
    assert_exact(winnow, tmp_path, "llama", CHATML, tools=False, count=100)


CALL = {"function": {"name": "ls", "arguments": {"path": "a b", "all": True}}}
DIALOGUE = [
    {"role": "system", "content": "Be brief. "},
    {"role": "user", "content": "Hi\n"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "Greet."},
    {"role": "user", "content": "List"},
    {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [CALL]},
    {"role": "tool", "content": "x"},
    {"role": "tool", "content": "y"},
]


@pytest.mark.parametrize(
    ("architecture", "think", "old_thought", "true", "opening"),
    [
        ("qwen4exp", "medium", "<think>\nGreet.\n</think>\n\n", "true", "<think>\n"),
        ("qwen4exp", "off", "<think>\nGreet.\n</think>\n\n", "true", "<think>\n\n</think>\n\n"),
        ("qwen35moe", "high", "", "True", "<think>\n"),
    ],
)
def test_a_qwen_dialogue(winnow, tmp_path, architecture, think, old_thought, true, opening):
    (reply,) = drive(winnow, write_model(tmp_path, architecture, None), [{"messages": DIALOGUE, "think": think}])
    assert reply["text"] == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        f"<|im_start|>assistant\n{old_thought}Hello<|im_end|>\n<|im_start|>user\nList<|im_end|>\n"
        "<|im_start|>assistant\n<think>\nLook.\n</think>\n\n<tool_call>\n<function=ls>\n<parameter=path>\na b\n"
        f"</parameter>\n<parameter=all>\n{true}\n</parameter>\n</function>\n</tool_call><|im_end|>\n"
        "<|im_start|>user\n<tool_response>\nx\n</tool_response>\n<tool_response>\ny\n</tool_response><|im_end|>\n"
        f"<|im_start|>assistant\n{opening}"
    )


def test_no_part_of_a_request_becomes_a_control_token(winnow, tmp_path):
    def request(text):
        call = {"function": {"name": text, "arguments": {text: text, "list": [text]}}}
        roles = ["system", "user", "assistant", "tool"]
        messages = [{"role": role, "content": text, "reasoning_content": text, "tool_calls": [call]} for role in roles]
        return {"messages": messages, "tools": [{"description": text}]}

    tokenizer, pasted = oracle("qwen35"), "x".join(MARKERS)
    alone = {"messages": [{"role": "user", "content": pasted}], "think": "medium"}
    replies = drive(winnow, write_model(tmp_path, "qwen4exp", None), [request("x"), request(pasted), alone])
    controls = [[token for token in reply["ids"] if token in tokenizer.get_added_tokens_decoder()] for reply in replies]
    assert controls[0] == controls[1]
    assert replies[2]["ids"][1 : replies[2]["boundaries"][1] - 2] == plain_ids(tokenizer, "user\n" + pasted)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "has no chat template"),
        ("{{ '<|start_header_id|>' }}", "(Llama 3) is not supported"),
        (CHATML.replace("message.content", "message.content | trim"), "(an extended ChatML) is not supported"),
    ],
)
def test_other_templates_are_refused(winnow, tmp_path, source, words):
    (reply,) = drive(winnow, write_model(tmp_path, "llama", source), [{"messages": DIALOGUE[:2]}])
    assert "model.gguf" in reply["error"] and words in reply["error"] and "--raw" in reply["error"]
