"""Which tokens the chat routes list, and how a large list is streamed."""

from harness import build_http_request
from wire import AGENT, CALLS, REASONING, TOOLS, get_choice_deltas

END = "<|im_end|>"
ANSWER = ["t", "h", b"\xc3", b"\xa5", " <", "b"]  # begins like the marker; "<" is withheld, then released
ANSWER_TOKENS = ["t", "h", r"bytes:\xc3", r"bytes:\xa5", " <", "b"]
INCLUDE_LOGPROBS = {"include": ["message.output_text.logprobs"]}


def list_tokens(daemon, **fields):
    """The tokens of logprobs.content and token_ids, which must be the same streaming and non-streaming."""
    fields |= {"logprobs": True, "return_token_ids": True, "tools": TOOLS}
    results = [
        (
            [
                entry["token"]
                for choice in choices
                for entry in (choice["logprobs"] or {"content": []})["content"]
            ],
            [token for choice in choices for token in choice.get("token_ids", [])],
        )
        for choices in (
            daemon.request_chat(**fields)["choices"],
            get_choice_deltas(daemon.request_chat(stream=True, **fields)),
        )
    ]
    assert results[0] == results[1]
    return results[0]


def test_logprobs_list_only_the_content(serve_script):
    daemon = serve_script([*REASONING, "\n\n", *ANSWER], **AGENT)
    answer_ids = daemon.script[len(REASONING) + 1 :]
    assert list_tokens(daemon) == ([*ANSWER_TOKENS, END], daemon.script)
    assert list_tokens(daemon, include_reasoning=False) == ([*ANSWER_TOKENS, END], answer_ids)
    assert list_tokens(daemon, include_reasoning=False, stop="thy") == ([*ANSWER_TOKENS, END], answer_ids)
    for count in range(1, len(REASONING) + 1):
        assert list_tokens(daemon, include_reasoning=False, max_tokens=count) == ([], [])

    for include_reasoning in True, False:
        body = {"input": "x", "include_reasoning": include_reasoning} | INCLUDE_LOGPROBS
        *reasoning, message = daemon.call_endpoint("/v1/responses", **body)["output"]
        assert len(reasoning) == include_reasoning
        assert [entry["token"] for entry in message["content"][0]["logprobs"]] == [*ANSWER_TOKENS, END]


def test_logprobs_omit_calls(serve_script):
    daemon = serve_script([*REASONING, "Looking", ".", *CALLS], **AGENT)
    assert list_tokens(daemon, include_reasoning=False) == (["Looking", "."], daemon.script[len(REASONING) :])


LARGE_STREAM = {"input": "x", "stream": True, "ignore_eos": True, "top_logprobs": 20} | INCLUDE_LOGPROBS


def test_the_end_of_a_responses_stream_is_sent_in_slices(tiny_daemon):
    """Its last four events have 1.3 MB each. The event loop serializes one HTTP chunk at a time."""
    body = LARGE_STREAM | {"max_output_tokens": 1000, "logit_bias": {"65": 100}}
    with tiny_daemon.connect() as connection:
        response = connection.send(build_http_request("POST", "/v1/responses", body)).read_head()
        chunks = list(iter(connection.read_chunk, b""))
    assert max(map(len, chunks)) < 512 * 1024
    response.body = b"".join(chunks)
    *events, text_done, part_done, item_done, incomplete = response.parse_events()
    expected = [entry for event in events for entry in event.get("logprobs", [])]
    assert len(expected) == 1000
    assert text_done["logprobs"] == part_done["part"]["logprobs"] == expected
    assert [item_done["item"]] == incomplete["response"]["output"]
    assert item_done["item"]["content"][0]["logprobs"] == expected
