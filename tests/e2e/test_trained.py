"""The official client against trained weights."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from harness import MODEL
from wire import assert_matches_openai, chat_in_both_modes

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    country: Literal["France", "Japan"]


def test_it_responds_and_ends_its_turn(trained_daemon):
    client, arguments = (
        trained_daemon.create_client(),
        {"model": MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 200},
    )
    choice = client.chat.completions.create(**arguments).choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    with client.chat.completions.stream(**arguments) as stream:
        assert (
            "".join(event.delta for event in stream if event.type == "content.delta")
            == choice.message.content
        )
    response = client.responses.create(model=MODEL, input=QUESTION, temperature=0, max_output_tokens=200)
    assert response.output_text == choice.message.content


def test_batched_chats_each_get_their_own_response(trained_daemon):
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}

    def request_capital(country):
        return chat_in_both_modes(
            trained_daemon, f"What is the capital of {country}?", temperature=0, max_tokens=8
        )["content"]

    with ThreadPoolExecutor(len(capitals)) as pool:
        assert all(
            city in content
            for city, content in zip(capitals.values(), pool.map(request_capital, capitals), strict=True)
        )


def test_echo_ranks_continuations_as_evaluation_harnesses_do(trained_daemon):
    prompts = [f"The capital of France is {city}" for city in ("Paris", "London")]
    response = trained_daemon.create_client().completions.create(
        model=MODEL, prompt=prompts, echo=True, logprobs=1, max_tokens=0
    )
    right, wrong = (choice.logprobs for choice in response.choices)
    assert "".join(right.tokens) == prompts[0] and right.text_offset[-1] == prompts[0].index(" Paris")
    assert right.token_logprobs[-1] > wrong.token_logprobs[-1] + 2


def test_parse_fills_a_pydantic_model(trained_daemon):
    response = trained_daemon.create_client().chat.completions.parse(
        model=MODEL, messages=QUESTION, response_format=City, temperature=0
    )
    assert response.choices[0].message.parsed.country == "France"


def test_a_tool_loop(trained_daemon):
    client, tools = trained_daemon.create_client(), [openai.pydantic_function_tool(City)]
    arguments = {"model": MODEL, "tools": tools, "temperature": 0, "max_tokens": 100}
    with client.chat.completions.stream(
        messages=QUESTION, tool_choice="required", parallel_tool_calls=False, **arguments
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, City)
    result = {"role": "tool", "tool_call_id": call.id, "content": "The capital of France is Paris."}
    response = client.chat.completions.create(
        messages=[*QUESTION, choice.message, result], extra_body={"return_token_ids": True}, **arguments
    )
    prompt = trained_daemon.call_endpoint("/detokenize", tokens=response.prompt_token_ids)["prompt"]
    assert "<|im_start|>user\n<tool_response>\nThe capital of France is Paris.\n</tool_response>" in prompt
    # This model was not trained on tool results, so the content is not checked.
    assert response.choices[0].message.content and not response.choices[0].message.tool_calls


def test_its_responses_match_openai_s_schemas(trained_daemon):
    assert_matches_openai(
        "CreateChatCompletionResponse",
        trained_daemon.request_chat(QUESTION, max_tokens=4, logprobs=True, top_logprobs=5),
    )
