"""What the device decides: sampling, penalties, biases and log-probabilities.

Each check compares a response with its own log-probabilities, or tolerates rounding, so that it holds on
any device and in any batch.
"""

import collections
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from wire import GREEDY, HIGH_TEMPERATURE, TOKENS_AS_IDS, complete_in_both_modes, generate_tokens

pytestmark = pytest.mark.device
END_TOKEN = 514


def generate_with_top_logprobs(daemon, prompt, **fields):
    """Each generated token, with the log-probabilities of the 20 likeliest (best first) and its own."""
    choice = daemon.request_completion(prompt, logprobs=20, **(GREEDY | TOKENS_AS_IDS | fields))["choices"][0]
    tops = [
        {int(name[9:]): logprob for name, logprob in top.items()}
        for top in choice["logprobs"]["top_logprobs"]
    ]
    return list(zip(choice["token_ids"], tops, strict=True))


def get_next_logprobs(daemon, prompt):
    return generate_with_top_logprobs(daemon, prompt, max_tokens=1)[0][1]


# A prompt and a decode sum in different orders. A score at the wrong position is off by several units.
ROUNDING_TOLERANCE = 0.2


def test_echo_scores_a_prompt_as_it_was_generated(tiny_daemon):
    generated = tiny_daemon.request_completion(
        [7, 8, 9], max_tokens=300, logprobs=3, **GREEDY, **TOKENS_AS_IDS
    )["choices"][0]
    prompt = [7, 8, 9, *generated["token_ids"]]
    for _ in range(2):  # the second time, the prefix cache holds the prompt
        echoed = complete_in_both_modes(
            tiny_daemon, prompt, max_tokens=0, logprobs=3, echo=True, **TOKENS_AS_IDS
        )
        scores = echoed["logprobs"]
        assert scores["tokens"] == [f"token_id:{token}" for token in prompt]
        assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
        assert scores["token_logprobs"][3:] == pytest.approx(
            generated["logprobs"]["token_logprobs"], abs=ROUNDING_TOLERANCE
        )
        assert all(
            name in top for name, top in zip(scores["tokens"][1:], scores["top_logprobs"][1:], strict=True)
        )
        assert echoed["finish_reason"] == "length"

    response = tiny_daemon.request_completion(prompt, max_tokens=1, prompt_logprobs=1)
    ranked = response["choices"][0]["prompt_logprobs"]
    assert ranked[0] is None
    own = [entry[str(token)]["logprob"] for entry, token in zip(ranked[1:], prompt[1:], strict=True)]
    assert own == pytest.approx(scores["token_logprobs"][1:], abs=ROUNDING_TOLERANCE)


def test_a_seed_repeats_and_its_absence_does_not(tiny_daemon):
    def sample_tokens(**fields):
        return generate_tokens(tiny_daemon, max_tokens=12, **HIGH_TEMPERATURE, **fields)

    for seed in 0, -1, 2**53, 2**64 - 2:
        assert sample_tokens(seed=seed) == sample_tokens(seed=seed) != sample_tokens(seed=seed + 1)
    assert sample_tokens() != sample_tokens()


def test_a_seed_gives_the_same_noise_whatever_else_is_in_the_batch(tiny_daemon):
    def sample_tokens(seed):
        return generate_tokens(
            tiny_daemon, [seed] * (1 + 9 * seed), max_tokens=12, seed=seed, **HIGH_TEMPERATURE
        )

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(sample_tokens, range(12))) == [sample_tokens(seed) for seed in range(12)]
    response = tiny_daemon.request_completion([0], n=4, max_tokens=12, seed=0, **(GREEDY | HIGH_TEMPERATURE))
    choices = response["choices"]
    assert choices[0]["token_ids"] == sample_tokens(0)
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 4


def test_choices_that_share_a_prompt_each_go_on_from_their_own_tokens(tiny_daemon):
    prompt = list(range(100))  # it ends inside a page, which each choice needs its own copy of
    response = tiny_daemon.request_completion(
        prompt, n=4, max_tokens=40, logprobs=0, **(GREEDY | HIGH_TEMPERATURE | {"seed": 0})
    )
    for choice in response["choices"]:
        echoed = tiny_daemon.request_completion(
            prompt + choice["token_ids"], max_tokens=0, echo=True, logprobs=0
        )["choices"][0]
        assert echoed["logprobs"]["token_logprobs"][100:] == pytest.approx(
            choice["logprobs"]["token_logprobs"], abs=ROUNDING_TOLERANCE
        )


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-30}], ids=str
)
def test_the_strictest_filters_keep_the_best_token(tiny_daemon, fields):
    assert all(
        top[token] == max(top.values())
        for token, top in generate_with_top_logprobs(tiny_daemon, "hello", **({"temperature": 1} | fields))
    )


def filter_distribution(logprobs, temperature, top_k=None, top_p=1, min_p=0):
    """The distribution that sampling must follow."""
    weights = {token: math.exp(logprob / temperature) for token, logprob in list(logprobs.items())[:top_k]}
    kept = [token for token, weight in weights.items() if weight >= min_p * max(weights.values())]
    while sum(weights[token] for token in kept[:-1]) >= top_p * sum(weights.values()):
        kept.pop()
    return {token: weights[token] / sum(weights[other] for other in kept) for token in kept}


def draw_first_tokens(daemon, **fields):
    responses = (
        daemon.request_completion("hello", n=128, max_tokens=1, seed=seed, **(GREEDY | fields))
        for seed in range(0, 4096, 128)
    )
    return [choice["token_ids"][0] for response in responses for choice in response["choices"]]


def assert_drawn_from(draws, probabilities):
    counts, degrees_of_freedom = collections.Counter(draws), len(probabilities) - 1
    assert set(counts) == set(probabilities)
    chi_square = sum(
        (counts[key] - len(draws) * probability) ** 2 / (len(draws) * probability)
        for key, probability in probabilities.items()
    )
    assert chi_square < degrees_of_freedom + 5 * math.sqrt(2 * degrees_of_freedom)


@pytest.mark.parametrize(
    "fields", [{"top_k": 6, "top_p": 1}, {"top_k": 12, "top_p": 0.7}, {"min_p": 0.2}], ids=str
)
def test_samples_follow_the_filtered_distribution(tiny_daemon, fields):
    probabilities = filter_distribution(get_next_logprobs(tiny_daemon, "hello"), 2, **fields)
    assert 2 < len(probabilities) < 20
    assert_drawn_from(draw_first_tokens(tiny_daemon, temperature=2, **fields), probabilities)


def test_unfiltered_samples_follow_the_model_s_own_probabilities(tiny_daemon):
    probabilities = {
        token: math.exp(logprob) for token, logprob in get_next_logprobs(tiny_daemon, "hello").items()
    }
    draws = [
        token if token in probabilities else "other"
        for token in draw_first_tokens(tiny_daemon, temperature=1)
    ]
    assert_drawn_from(draws, probabilities | {"other": 1 - sum(probabilities.values())})


def test_logit_bias_bans_and_forces(tiny_daemon):
    best, second, *_ = get_next_logprobs(tiny_daemon, "hello")
    assert generate_tokens(tiny_daemon, max_tokens=1, logit_bias={best: -100}) == [second]
    assert generate_tokens(tiny_daemon, max_tokens=3, logit_bias={0: 100}) == [0, 0, 0]


@pytest.mark.parametrize("presence, frequency", [(-2, 0), (0, -0.5), (1.5, 0), (-2, 0.7)])
def test_presence_and_frequency_penalties_count_the_output_tokens(tiny_daemon, presence, frequency):
    counts, changed = collections.Counter(), 0
    for token, top in generate_with_top_logprobs(
        tiny_daemon, "hello", max_tokens=150, presence_penalty=presence, frequency_penalty=frequency
    ):
        scores = {
            other: logprob - presence * (counts[other] > 0) - frequency * counts[other]
            for other, logprob in top.items()
        }
        assert scores[token] >= max(scores.values()) - 1e-4
        changed += top[token] < max(top.values())
        counts[token] += 1
    assert changed


def test_the_repetition_penalty_covers_the_prompt_too(tiny_daemon):
    seen = list(range(0, 400, 3))
    for token, top in generate_with_top_logprobs(tiny_daemon, seen, max_tokens=60, repetition_penalty=1000):
        assert token not in seen and top[token] == max(top[other] for other in top if other not in seen)
        seen.append(token)


def test_min_tokens_suppresses_end_and_stop_tokens(tiny_daemon):
    for fields in {"logit_bias": {END_TOKEN: 100}}, {"logit_bias": {7: 100}, "stop_token_ids": [7]}:
        assert [
            len(generate_tokens(tiny_daemon, ignore_eos=False, min_tokens=count, **fields))
            for count in (0, 5)
        ] == [
            1,
            6,
        ]
