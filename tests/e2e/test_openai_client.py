"""The official openai package, with its helpers, against scripted and random models."""

import json
from typing import Literal

import pytest
from harness import MODEL
from wire import AGENT, CALL_ARGUMENTS, CALLS, HIGH_TEMPERATURE, QUESTION, TOOLS, WORDS

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")
# The package marks /v1/completions and max_tokens so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


class Wind(pydantic.BaseModel):
    knots: int = pydantic.Field(ge=0, le=60)
    heading: Literal["north", "south"]


class Forecast(pydantic.BaseModel):
    code: str = pydantic.Field(pattern=r"^[A-Z]{3}$")
    winds: list[Wind] = pydantic.Field(min_length=1, max_length=3)
    warm: bool | None


def test_the_openai_client_completes_and_streams(serve_script):
    client = serve_script(WORDS).create_client()
    non_streaming = client.completions.create(model=MODEL, prompt="abc")
    assert (non_streaming.choices[0].text, non_streaming.choices[0].finish_reason) == ("".join(WORDS), "stop")
    assert (
        non_streaming.usage.prompt_tokens,
        non_streaming.usage.completion_tokens,
        non_streaming.usage.total_tokens,
    ) == (3, 7, 10)
    chunks = client.completions.create(model=MODEL, prompt="abc", stream=True)
    assert [chunk.choices[0].text for chunk in chunks] == [*WORDS, ""]


def test_the_openai_client_chats_and_streams(serve_script):
    client = serve_script(["Hi", " there"]).create_client()
    choice = client.chat.completions.create(model=MODEL, messages=QUESTION).choices[0]
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        "Hi there",
        "stop",
    )
    with client.chat.completions.stream(
        model=MODEL, messages=QUESTION, n=2, logprobs=True, stream_options={"include_usage": True}
    ) as stream:
        final = stream.get_final_completion()
    assert [choice.message.content for choice in final.choices] == ["Hi there"] * 2
    assert [entry.token for entry in final.choices[1].logprobs.content] == ["Hi", " there", "<|im_end|>"]
    assert final.usage.completion_tokens == 6


def test_a_tool_loop_with_the_openai_client(serve_script):
    daemon = serve_script(CALLS, **AGENT)
    client = daemon.create_client()
    with client.chat.completions.stream(model=MODEL, messages=QUESTION, tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0].message
    non_streaming = (
        client.chat.completions.create(model=MODEL, messages=QUESTION, tools=TOOLS).choices[0].message
    )
    assert non_streaming.content is None
    for message in streamed, non_streaming:
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == CALL_ARGUMENTS
        assert len({call.id for call in message.tool_calls}) == 2
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "Snow"} for call in message.tool_calls
        ]
        follow_up = client.chat.completions.create(
            model=MODEL,
            messages=[*QUESTION, message, *results],
            tools=TOOLS,
            extra_body={"return_token_ids": True},
        )
        prompt = daemon.call_endpoint("/detokenize", tokens=follow_up.prompt_token_ids)["prompt"]
        assert '"arguments": {"city": "Åre", "days": 1}}' in prompt  # an object, not a quoted string
        assert prompt.count("<|im_start|>tool\nSnow") == 2


@pytest.mark.parametrize("seed", range(3))
def test_parse_gives_pydantic_objects_from_a_random_model(tiny_daemon, seed):
    client, arguments = (
        tiny_daemon.create_client(),
        {"model": MODEL, "messages": QUESTION, "response_format": Forecast, "seed": seed},
    )
    choices = client.chat.completions.parse(n=4, **arguments).choices
    assert all(isinstance(choice.message.parsed, Forecast) for choice in choices)
    with client.chat.completions.stream(**arguments) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == choices[0].message.parsed


def test_parse_gives_pydantic_tool_arguments(serve_script):
    client = serve_script(["No"], "--reasoning-parser", "none", **AGENT).create_client()
    tools = [openai.pydantic_function_tool(Wind)]
    response = client.chat.completions.parse(
        model=MODEL,
        messages=QUESTION,
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
        seed=0,
        **HIGH_TEMPERATURE,
    )
    assert isinstance(response.choices[0].message.tool_calls[0].function.parsed_arguments, Wind)


def test_responses_parse_gives_a_pydantic_object_from_a_random_model(tiny_daemon):
    response = tiny_daemon.create_client().responses.parse(
        model=MODEL, input="x", text_format=Forecast, extra_body={"seed": 0}
    )
    assert isinstance(response.output_parsed, Forecast)


def test_models_are_listed_and_retrieved(serve_model, tiny_directory):
    client = serve_model(tiny_directory, "--served-model-name", 'org/a "b"', "alias").create_client()
    assert [model.id for model in client.models.list()] == ['org/a "b"', "alias"]
    assert client.models.retrieve('org/a "b"').max_model_len == 2048


def test_errors_become_the_client_s_exceptions(serve_model, tiny_directory):
    daemon = serve_model(tiny_directory, "--api-key", "right", "--debug-failing-step", 3)
    create = daemon.create_client(api_key="right").chat.completions.create
    with pytest.raises(openai.AuthenticationError):
        daemon.create_client(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        create(model="other", messages=QUESTION)
    with pytest.raises(openai.BadRequestError) as raised:
        create(model=MODEL, messages=QUESTION, max_tokens=5000, stream=True)
    assert (raised.value.param, raised.value.code) == ("max_tokens", "context_length_exceeded")
    assert raised.value.request_id.startswith("req_")
    with pytest.raises(openai.APIError, match="engine failed"):
        list(create(model=MODEL, messages=QUESTION, stream=True, extra_body={"ignore_eos": True}))
    assert daemon.wait_for_exit() == 1
