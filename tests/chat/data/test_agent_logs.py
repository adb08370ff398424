"""The logs of each service give the sample that the same conversation has in OpenAI's chat form."""

import base64
import json

import pytest

from loadstone import ChatDataset, Processor
from loadstone.errors import UsageError
from tests.chat.data.support import assert_same, turns, write_image
from tests.support import shared

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": ["city"],
}
HEAD = {"name": "weather", "description": "Tells the weather."}
TOOL = {"type": "function", "function": HEAD | {"parameters": SCHEMA}}
CITIES = {"1": "Oslo", "2": "Rome"}
RESULTS = {"2": "warm", "1": "cold"}  # The second comes back first.


def call(number):
    return {
        "id": number,
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": CITIES[number]}},
    }


def openai(data):
    return {
        "tools": [TOOL],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {
                "role": "user",
                "content": [
                    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
                    {"type": "text", "text": "Here or Rome?"},
                ],
            },
            {
                "role": "assistant",
                "reasoning_content": "Ask both.",
                "content": "",
                "tool_calls": [*map(call, CITIES)],
            },
            *({"role": "tool", "tool_call_id": number, "content": RESULTS[number]} for number in CITIES),
            {"role": "assistant", "reasoning_content": "Compare.", "content": "Rome."},
        ],
    }


def anthropic(data):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    uses = [
        {"type": "tool_use", "id": n, "name": "weather", "input": {"city": city}}
        for n, city in CITIES.items()
    ]
    results = [{"type": "tool_result", "tool_use_id": n, "content": text} for n, text in RESULTS.items()]
    return {
        "model": "some-model",
        "max_tokens": 1024,
        "thinking": {"type": "enabled", "budget_tokens": 2048},
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": [HEAD | {"input_schema": SCHEMA}],
        "messages": [
            *turns(
                [image, {"type": "text", "text": "Here or Rome?"}],
                [{"type": "thinking", "thinking": "Ask both.", "signature": "Eq" * 99}, *uses],
            ),
            *turns(
                results, [{"type": "thinking", "thinking": "Compare."}, {"type": "text", "text": "Rome."}]
            ),
        ],
    }


def gemini(data):
    schema = json.loads(json.dumps(SCHEMA).replace('"object"', '"OBJECT"').replace('"string"', '"STRING"'))
    calls = [
        {"functionCall": {"id": n, "name": "weather", "args": {"city": city}}} for n, city in CITIES.items()
    ]
    results = [
        {"functionResponse": {"id": n, "name": "weather", "response": {"output": t}}}
        for n, t in RESULTS.items()
    ]
    parts = [
        [{"inlineData": {"mimeType": "image/png", "data": data}}, {"text": "Here or Rome?"}],
        [{"text": "Ask both.", "thought": True}, calls[0] | {"thoughtSignature": "Eq" * 99}, calls[1]],
        results,
        [{"text": "Compare.", "thought": True}, {"text": "Rome."}, {"thoughtSignature": "Eq"}],
    ]
    return {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "generationConfig": {"temperature": 1},
        "tools": [{"functionDeclarations": [HEAD | {"parameters": schema}]}],
        "contents": [
            {"role": role, "parts": own} for role, own in zip(["user", "model"] * 2, parts, strict=True)
        ],
    }


def responses(data):
    def thought(text):
        return {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": text}]}

    image = {"type": "input_image", "image_url": f"data:image/png;base64,{data}", "detail": "auto"}
    said = {"type": "output_text", "text": "Rome.", "annotations": []}
    return {
        "instructions": "Be brief.",
        "tools": [{"type": "function", **HEAD, "parameters": SCHEMA}],
        "input": [
            {"role": "user", "content": [image, {"type": "input_text", "text": "Here or Rome?"}]},
            thought("Ask both."),
            *(
                {
                    "type": "function_call",
                    "call_id": n,
                    "name": "weather",
                    "arguments": json.dumps({"city": city}),
                }
                for n, city in CITIES.items()
            ),
            *({"type": "function_call_output", "call_id": n, "output": text} for n, text in RESULTS.items()),
        ],
        "output": [
            thought("Compare."),
            {"type": "message", "role": "assistant", "status": "completed", "content": [said]},
        ],
    }


def mcp(data):
    row = openai(data)
    row["messages"][3:5] = row["messages"][4:2:-1]
    return row | {
        "tools": [HEAD | {"title": "Weather", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}}]
    }


def bedrock(data):
    return openai(data) | {"tools": [{"toolSpec": HEAD | {"inputSchema": {"json": SCHEMA}}}]}


@pytest.fixture(scope="module", params=["qwen3.5", "gemma4"])
def agent(request):
    return Processor.from_pretrained(shared(f"data/models/{request.param}"))


@pytest.mark.parametrize("log", [anthropic, gemini, responses, mcp, bedrock])
def test_a_log_gives_the_sample_of_openais_form(log, agent, tmp_path):
    data = base64.b64encode(write_image(tmp_path / "a.png").read_bytes()).decode()
    expected, sample = ChatDataset([openai(data), log(data)], agent)
    assert agent.decode(sample["input_ids"]) == agent.decode(expected["input_ids"])
    assert_same(sample, expected)
    text = agent.decode(sample["input_ids"])
    assert "Where." in text
    assert text.index("cold") < text.index("warm")
    assert ChatDataset([log(data)], agent, task="prompt").reference(0) == "Rome."
    if log in (anthropic, mcp):
        row = log(data)
        system = [{"role": "system", "content": "Be brief."}] * (log is anthropic)
        assert_same(agent(system + row["messages"], tools=row["tools"], train=True), expected)


def test_a_result_that_cannot_follow_its_call_is_refused(processor):
    asked, answer = turns("Go.")
    result = {"role": "tool", "tool_call_id": "2", "content": "warm"}
    with pytest.raises(UsageError, match="'1' has no result"):
        ChatDataset([[asked, answer | {"tool_calls": [call("1"), call("2")]}, result, answer]], processor)[0]


def test_the_pieces_of_an_answer_are_one_turn_or_refused(processor):
    piece = {"role": "tool_call", "content": json.dumps(call("1")["function"])}
    [_, whole] = ChatDataset([[*turns("Go.", "Wait."), piece]], processor).chat(0)["messages"]
    assert (whole["content"], len(whole["tool_calls"])) == ("Wait.", 1)
    with pytest.raises(UsageError, match="same weight"):
        ChatDataset([[*turns("Go.", "Wait."), piece | {"loss": False}]], processor)[0]
    thinking = {"role": "function_call", "content": "<think>Ask.</think>" + piece["content"]}
    assert (
        ChatDataset([[turns("Go.")[0], thinking]], processor).chat(0)["messages"][1]["reasoning_content"]
        == "Ask."
    )


def test_openais_preference_rows(processor):
    asked, good = turns("Hi", "Hello.")
    row = {
        "input": {"messages": [asked], "tools": [TOOL], "parallel_tool_calls": True},
        "preferred_output": [good],
        "non_preferred_output": [good | {"content": "No."}],
    }
    pair = ChatDataset([row], processor, task="preference")[0]
    assert [processor.decode(side["labels"]) for side in pair.values()] == [
        "Hello.<|im_end|>",
        "No.<|im_end|>",
    ]
    assert "weather" in processor.decode(pair["rejected"]["input_ids"])


ASKED, SAID = turns("Go.", "Cold.")
WAITING = SAID | {"content": "", "tool_calls": [call("1")]}
COLD = {"role": "tool", "tool_call_id": "1", "content": "cold"}
ONE_CALL = {"tools": [TOOL], "messages": [ASKED, WAITING, COLD, SAID]}
TEXT = {"type": "text", "text": "Cold."}
USE = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "cold"}]}
MCP_TOOL = HEAD | {"inputSchema": SCHEMA}
GEMINI_TURNS = [
    {"role": "user", "parts": [{"text": "Go."}]},
    {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": {"city": "Oslo"}}}]},
    {
        "role": "function",
        "parts": [{"functionResponse": {"name": "weather", "response": {"output": "cold"}}}],
    },
]
OUTPUT = [
    {"type": "mcp_list_tools", "id": "l", "server_label": "s", "tools": [HEAD | {"input_schema": SCHEMA}]},
    {"type": "mcp_call", "id": "1", "name": "weather", "arguments": '{"city": "Oslo"}', "output": "cold"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Cold."}]},
]
SAME_AS_ONE_CALL = {
    "results inside the answer": ONE_CALL | {"messages": turns("Go.", [USE, RESULT, TEXT])},
    "Anthropic's MCP blocks": ONE_CALL
    | {
        "messages": turns("Go.", [USE | {"type": "mcp_tool_use"}, RESULT | {"type": "mcp_tool_result"}, TEXT])
    },
    "an MCP server's own objects": {
        "tools": {"tools": [MCP_TOOL]},
        "messages": [
            ASKED,
            WAITING,
            COLD | {"content": {"content": RESULT["content"], "isError": False}},
            SAID,
        ],
    },
    "a chat completion": {
        "request": {"tools": [TOOL], "messages": [ASKED, WAITING, COLD]},
        "response": {"id": "c1", "choices": [{"index": 0, "message": SAID, "finish_reason": "stop"}]},
    },
    "Gemini's client": {
        "config": {"tools": [{"function_declarations": [HEAD | {"parameters": SCHEMA}]}], "temperature": 0},
        "contents": GEMINI_TURNS,
        "candidates": [{"content": {"role": "model", "parts": [{"text": "Cold."}]}, "finishReason": "STOP"}],
    },
    "Responses with MCP": {
        "request": {"model": "m", "input": "Go.", "tools": [{"type": "mcp", "server_label": "s"}]},
        "response": {"object": "response", "output": OUTPUT, "usage": {"total_tokens": 9}},
    },
}


@pytest.mark.parametrize("name", SAME_AS_ONE_CALL)
def test_other_shapes_of_logs(name, agent):
    expected, sample = (ChatDataset([row], agent)[0] for row in (ONE_CALL, SAME_AS_ONE_CALL[name]))
    assert agent.decode(sample["input_ids"]) == agent.decode(expected["input_ids"])
    assert_same(sample, expected)


def test_a_response_gives_the_instructions_that_the_log_lacks(agent):
    response = {"object": "response", "instructions": "Be brief.", "tools": [TOOL], "output": OUTPUT[-1:]}
    expected = agent([{"role": "system", "content": "Be brief."}, ASKED, SAID], tools=[TOOL], train=True)
    assert_same(ChatDataset([{"input": "Go.", "response": response}], agent)[0], expected)


def test_a_thought_that_is_logged_alone_belongs_to_the_next_answer(agent):
    thought = SAID | {"content": [{"type": "thinking", "thinking": "Hm."}]}
    expected = agent([ASKED, SAID | {"reasoning_content": "Hm."}], train=True)
    assert_same(agent([ASKED, thought, SAID | {"content": [TEXT]}], train=True), expected)


def test_a_tool_that_takes_free_text(agent):
    made = {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "+ a line"}
    done = {"type": "custom_tool_call_output", "call_id": "1", "output": "cold"}
    in_chat = WAITING | {
        "tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "patch", "input": "+ a line"}}]
    }
    sample = agent([ASKED, made, done, SAID], tools=[{"type": "custom", "name": "patch"}], train=True)
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    assert_same(sample, agent([ASKED, in_chat, COLD, SAID], tools=tools, train=True))
    assert "+ a line" in agent.decode(sample["labels"])


def test_results_find_their_calls_wherever_they_lie(processor):
    both, warm = (
        WAITING | {"tool_calls": [call("1"), call("2")]},
        COLD | {"tool_call_id": "2", "content": "warm"},
    )

    def results(*between):
        messages = ChatDataset([[ASKED, both, *between, SAID]], processor).chat(0)["messages"]
        return [said["content"] for said in messages if said["role"] == "tool"]

    assert results(ASKED, warm, COLD) == ["cold", "warm"]
    assert results(warm, {"role": "tool", "content": "cold"}) == ["cold", "warm"]
    with pytest.raises(UsageError, match="'1' has several results"):
        results(COLD, COLD)


@pytest.mark.parametrize("name", ["qwen3", "qwen3-vl", "qwen3.5", "gemma4"])
def test_arguments_as_text_are_json_under_every_template(name):
    processor = Processor.from_pretrained(shared(f"data/models/{name}"))

    def sample(arguments):
        made = call("1") | {"function": {"name": "weather", "arguments": arguments}}
        return ChatDataset([[ASKED, WAITING | {"tool_calls": [made]}]], processor)[0]

    assert_same(sample('{"city": "Oslo"}'), sample({"city": "Oslo"}))
    for empty in ("", " "):
        assert_same(sample(empty), sample({}))
    for broken in ('{"city": "Os', "{'city': 'Oslo'}"):
        with pytest.raises(UsageError, match="not valid JSON"):
            sample(broken)


def completion(reason, **keys):
    choice = {"message": SAID, "finish_reason": reason, **keys}
    return {"request": {"messages": [ASKED]}, "response": {"choices": [choice]}}


def message(reason, text="Cold."):
    return SAID | {"type": "message", "content": [TEXT | {"text": text}], "stop_reason": reason}


def response(request=(), **keys):
    asked = {"model": "m", "input": "Go.", **dict(request)}
    return {"request": asked, "response": {"object": "response", "output": OUTPUT[-1:], **keys}}


def candidate(reason):
    said = {"role": "model", "parts": [{"text": "Cold."}]}
    return {"contents": GEMINI_TURNS[:1], "candidates": [{"content": said, "finishReason": reason}]}


@pytest.mark.parametrize(
    ("log", "finished", "cut"),
    [
        (completion, "stop", "length"),
        (lambda reason: completion(reason, stop_reason=151645), "stop", "content_filter"),
        (lambda reason: {"messages": [ASKED], "response": message(reason)}, "end_turn", "max_tokens"),
        (lambda reason: {"messages": [ASKED, message(reason)]}, "stop_sequence", "pause_turn"),
        (lambda reason: response(status=reason), "completed", "incomplete"),
        (
            lambda reason: {"input": "Go.", "output": [OUTPUT[-1] | {"status": reason}]},
            "completed",
            "incomplete",
        ),
        (candidate, "STOP", "MAX_TOKENS"),
        (lambda reason: {"messages": [ASKED, SAID], "finish_reason": reason}, "submitted", "length"),
    ],
)
def test_an_answer_that_the_service_cut_off_is_not_learned(log, finished, cut, processor):
    assert_same(ChatDataset([log(finished)], processor)[0], processor([ASKED, SAID], train=True))
    with pytest.raises(UsageError, match=f"'{cut}', so the service did not finish"):
        ChatDataset([log(cut)], processor)[0]
    assert_same(ChatDataset([log(cut)], processor, task="prompt")[0], processor([ASKED]))


@pytest.mark.parametrize(
    "stored", [{"previous_response_id": "resp_1"}, {"conversation": "conv_1"}, {"conversation": {"id": "c"}}]
)
def test_a_request_whose_history_the_service_has_is_refused(stored, processor):
    for log in (response(stored), response(**stored)):
        with pytest.raises(UsageError, match="lacks its history"):
            ChatDataset([log], processor)[0]
    assert len(ChatDataset([response(dict.fromkeys(stored))], processor)[0]["labels"])


def test_a_prefill_and_its_response_are_one_answer(processor):
    log = {"request": {"messages": turns("Go.", "Co")}, "response": message("end_turn", "ld.")}
    for row in (log, {"messages": [ASKED, SAID], "response": message("end_turn")}):
        assert_same(ChatDataset([row], processor)[0], processor([ASKED, SAID], train=True))
        assert ChatDataset([row], processor, task="prompt").reference(0) == "Cold."
