"""Random conversations, and Jinja2 as the oracle for them."""

import json

import jinja2.sandbox
from vocabularies import random_text

NUMBERS = [0, -7, 2**63, 1.0, -0.0, 0.1, 1e15, 1e16, 1e-4, 1.5e-5, 123456.789, 5e-324, 1.7976931348623157e308]


def compile_template(source):
    """As transformers does."""

    def raise_exception(message):
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    return environment.from_string(source)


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
        "think": rng.choice(["off", "low", "medium", "high", "max"]),
        "preserve_thinking": rng.random() < 0.5,
    }
    return request | {key: value for key, value in options.items() if rng.random() < 0.6}
