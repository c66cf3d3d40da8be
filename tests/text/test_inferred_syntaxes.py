"""The syntax inferred from each template reads, and its grammar allows, what that template's model writes.

The outputs here are written from each model's format, not rendered by the code under test."""

import json
import re

import pytest

from tests.text.text_driver import ROOT
from tests.text.tools_driver import parse_transcript, run_tools_driver

SHARED_DATA = ROOT.parent / "shared" / "data"
TEMPLATES = sorted([*SHARED_DATA.glob("*-templates/*.jinja"), *SHARED_DATA.glob("models/*/*.jinja")])
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

ARGUMENTS = {"city": 'Å "re"', "code": "42", "days": 2, "tags": [{"on": True, "label": "x"}]}
PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "tags": {
        "type": "array",
        "items": {"type": "object", "properties": {"on": {"type": "boolean"}, "label": {"type": "string"}}},
    },
}
CALLS = [("get_weather", ARGUMENTS), ("ns.clock", {})]


def make_tools(strict=False):
    schemas = {"get_weather": PROPERTIES, "ns.clock": {}}
    return [
        {"function": {"name": name, "strict": strict, "parameters": {"type": "object", "properties": each}}}
        for name, each in schemas.items()
    ]


def dump(value):
    return json.dumps(value, ensure_ascii=False)


def write_calls(call, prefix="", separator="", suffix="", member=None, count=2):
    """In `call`: NAME, INDEX, and ARGUMENTS as JSON or as each `member` with its KEY, VALUE and IS_STRING."""

    def write_member(key, value):
        is_string = isinstance(value, str)
        text = member.replace("KEY", key).replace("IS_STRING", dump(is_string))
        return text.replace("VALUE", value if is_string else dump(value))

    texts = []
    for index, (name, arguments) in enumerate(CALLS[:count]):
        body = "".join(write_member(*item) for item in arguments.items()) if member else dump(arguments)
        texts.append(call.replace("NAME", name).replace("INDEX", str(index)).replace("ARGUMENTS", body))
    return prefix + separator.join(texts) + suffix


def write_invoke_calls(prefix, list_tag, attribute=""):
    return write_calls(
        f'<{prefix}invoke name="NAME">\nARGUMENTS</{prefix}invoke>\n',
        f"<{list_tag}>\n",
        suffix=f"</{list_tag}>",
        member=f'<{prefix}parameter name="KEY"{attribute}>VALUE</{prefix}parameter>\n',
    )


def write_deepseek_calls(call, separator):
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return write_calls(call, "<｜tool▁calls▁begin｜>", separator, "<｜tool▁calls▁end｜>")


OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
HERMES = write_calls(f"<tool_call>\n{OBJECT}\n</tool_call>", separator="\n")
KIMI = write_calls(
    "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
    "<|tool_calls_section_begin|>",
    suffix="<|tool_calls_section_end|>",
)
PYTHON = '[get_weather(city="Å \\"re\\"", code="42", days=2, tags=[{"on": true, "label": "x"}]), ns.clock()]'
LFM = f"<|tool_call_start|>{PYTHON}<|tool_call_end|>"
GEMMA = (
    '<|tool_call>call:get_weather{city:<|"|>Å "re"<|"|>,code:<|"|>42<|"|>,days:2,'
    'tags:[{label:<|"|>x<|"|>,on:true}]}<tool_call|><|tool_call>call:ns.clock{}<tool_call|>'
)

# The first pattern that matches a template's path applies. None: the template does not show the syntax.
# LFM2's prints no calls. MiroThinker's assigns to dicts and needs dynamic scope, which Jinja2 rejects.
CALL_OUTPUTS = {
    "LFM2|Miro": None,
    "firefunction": write_calls(OBJECT, " functools[", ", ", "]"),
    "qwen3-coder|qwen3\\.[5-8]|Nemotron|StepFun": write_calls(
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        separator="\n",
        member="<parameter=KEY>\nVALUE\n</parameter>\n",
    ),
    "Seed": write_calls(
        "<seed:tool_call>\n<function=NAME>\nARGUMENTS</function>\n</seed:tool_call>",
        separator="\n",
        member="<parameter=KEY>VALUE</parameter>\n",
    ),
    "glm-4\\.[56]": write_calls(
        "\n<tool_call>NAME\nARGUMENTS</tool_call>",
        member="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
    ),
    "glm": write_calls(
        "<tool_call>NAMEARGUMENTS</tool_call>", member="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
    ),
    "interleaved": GEMMA,
    "gemma-4": GEMMA + "<|tool_response>",
    "gpt-oss": write_calls(
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS", count=1
    ),
    "deepseek-r1": write_deepseek_calls("function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```", "\n"),
    "V3\\.1.jinja$(?<!medium-v3.1.jinja)": write_deepseek_calls("NAME<｜tool▁sep｜>ARGUMENTS", ""),
    "DeepSeek-V3": write_invoke_calls("｜DSML｜", "｜DSML｜function_calls", ' string="IS_STRING"'),
    "DeepSeek-V4": write_invoke_calls("｜DSML｜", "｜DSML｜tool_calls", ' string="IS_STRING"'),
    "Muse": write_calls(
        ' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n'
        "ARGUMENTS</atem:invoke>\n</atem:function_calls>",
        separator="<|eom|><|start|>assistant",
        member='<atem:parameter name="KEY">VALUE</atem:parameter>\n',
    ),
    "llama-3\\.[12]": write_calls('{"name": "NAME", "parameters": ARGUMENTS}', count=1),
    "mistral-(nemo|v0)": write_calls(OBJECT, "[TOOL_CALLS][", ", ", "]"),
    "Mistral-Small": write_calls("[TOOL_CALLS]NAME[CALL_ID]abcDEF12INDEX[ARGS]ARGUMENTS"),
    "Ministral|Devstral": write_calls("[TOOL_CALLS]NAME[ARGS]ARGUMENTS"),
    "granite": write_calls(OBJECT, "<|tool_call|>[", ", ", "]"),
    "Apertus": write_calls('{"NAME": ARGUMENTS}', "<|tools_prefix|>[", ", ", "]<|tools_suffix|>"),
    "Apriel": write_calls(OBJECT, "<tool_calls>[", ", ", "]</tool_calls>"),
    "r-plus": write_calls(
        '{"tool_name": "NAME", "parameters": ARGUMENTS}', "Action:\n```json\n[\n    ", ",\n    ", "\n]```"
    ),
    "Cohere": write_calls(
        '    {"tool_call_id": "INDEX", "tool_name": "NAME", "parameters": ARGUMENTS}',
        "<|START_ACTION|>[\n",
        ",\n",
        "\n]<|END_ACTION|>",
    ),
    "GigaChat3-": write_calls(f"<|message_sep|>\n\nfunction call<|role_sep|>\n{OBJECT}", count=1),
    "GigaChat": write_calls(f"<|function_call|>{OBJECT}", count=1),
    "Kimi": KIMI,
    "medium-v3\\.1": write_calls("<function=NAME>ARGUMENTS</function>"),
    "medium-v3\\.2": write_calls("NAME\nARGUMENTS", separator=">>>"),
    "": HERMES,
}
# What precedes the reasoning, follows it, and surrounds the content.
REASONING_OUTPUTS = {
    "gemma-4": ("<|channel>thought\n", "\n<channel|>", "", ""),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        "",
    ),
    "Muse": (" to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>", ""),
    "Seed": ("<seed:think>", "</seed:think>", "", ""),
    "Cohere2": ("<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    "r7b": ("<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    "Apriel": ("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n", "", "\n[END FINAL RESPONSE]"),
    "Ministral|Devstral": ("[THINK]", "[/THINK]", "", ""),
    "Apertus": ("<|inner_prefix|>", "<|inner_suffix|>", "", ""),
    "medium-v3\\.2": ("<think>", "</think>", "all\n", ""),
    "": ("<think>\n", "\n</think>\n\n", "", ""),
}
# Their grammars must allow reasoning before a call.
REASONING_MODELS = (
    "gemma-4|gpt-oss|Muse|Seed|Cohere2|r7b|Apriel|Ministral|deepseek|glm|qwen3(\\.|-0)|QwQ|smollm3|granite"
    "|K2-Thinking|Bielik|Nemotron|StepFun|Reka|rwkv"
)


def get_name(path):
    return path.parent.name if path.name == "chat_template.jinja" else path.stem


def look_up(table, path):
    name = get_name(path) + ".jinja"
    return next(value for pattern, value in table.items() if re.search(pattern, name, re.IGNORECASE))


def is_reasoning_model(path):
    return re.search(REASONING_MODELS, get_name(path) + ".", re.IGNORECASE)


def parse_parts(transcript):
    assert transcript is not None, "the grammar forbids the text"
    parts = parse_transcript(transcript)
    return [(kind, json.loads(text) if kind == "arguments" else text) for kind, text in parts]


def get_expected_calls(output):
    calls = [call for call in CALLS if call[0] in output]
    return [part for name, arguments in calls for part in [("call", name), ("arguments", arguments)]]


def run_template(source, **body):
    return run_tools_driver(template=source, tokenizer_config=TOKENS, **{"tools": make_tools()} | body)


def check_calls(source, output, reasoning="", **body):
    """The calls parse, and are allowed when required and when strict."""
    expected = [("reasoning", "Hm.")] * bool(reasoning) + get_expected_calls(output)
    output = reasoning + output
    for fields in (
        {"outputs": [output]},
        {"texts": [output], "tool_choice": "required"},
        {"texts": [output], "tools": make_tools(strict=True)},
    ):
        result = run_template(source, **body, **fields)
        assert isinstance(result, list), result
        assert parse_parts(result[0]) == expected, fields.keys()


every_template = pytest.mark.parametrize("path", TEMPLATES, ids=get_name)


@every_template
def test_calls_are_parsed_and_allowed(path):
    output = look_up(CALL_OUTPUTS, path)
    if output is None:
        assert "--tool-call-parser" in run_template(path.read_text(), outputs=[])["error"]
        return
    check_calls(path.read_text(), output)
    if is_reasoning_model(path):
        opening, closing, _, _ = look_up(REASONING_OUTPUTS, path)
        check_calls(path.read_text(), output, f"{opening}Hm.{closing}")


@every_template
def test_reasoning_and_content_are_separated(path):
    opening, closing, before, after = look_up(REASONING_OUTPUTS, path)
    tools = make_tools() if look_up(CALL_OUTPUTS, path) else []
    outputs = [f"{opening}Hm.{closing}{before}Yes.{after}", f"{before}Yes.{after}"]
    expected = ["|reasoning:Hm.|content:Yes.", "|content:Yes."]
    assert run_template(path.read_text(), tools=tools, outputs=outputs) == expected
    if tools and is_reasoning_model(path):
        assert run_template(path.read_text(), tools=make_tools(strict=True), texts=outputs) == expected


@every_template
def test_a_call_cut_inside_its_arguments_is_unclosed(path):
    if output := look_up(CALL_OUTPUTS, path):
        cuts = [output[:end] for end in range(output.index("get_weather") + 11, output.index("label"))]
        for transcript in run_template(path.read_text(), outputs=cuts[12:]):
            assert transcript.endswith("|unclosed:") and "|content:" not in transcript


def make_template(call, member="", prefix="", separator="", suffix="", reasoning=""):
    """A template that no model has, from write_calls's patterns."""
    value = "{{ value if value is string else value | tojson }}"
    member = member.replace("KEY", "{{ key }}").replace("VALUE", value)
    member = member.replace("IS_STRING", "{{ (value is string) | tojson }}")
    members = "{% for key, value in c.function.arguments.items() %}" + member + "{% endfor %}"
    call = call.replace("NAME", "{{ c.function.name }}").replace("INDEX", "{{ loop.index0 }}")
    call = call.replace("ARGUMENTS", members if member else "{{ c.function.arguments | tojson }}")
    source = (
        "{{ tools | tojson }}{% for m in messages %}<|role|>{{ m.role }}<|text|>"
        "{% if m.reasoning_content %}" + reasoning + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + prefix + "{% for c in m.tool_calls %}"
        "{% if not loop.first %}" + separator + "{% endif %}" + call + "{% endfor %}" + suffix + "{% endif %}"
        "<|stop|>{% endfor %}{% if add_generation_prompt %}<|role|>assistant<|text|>{% endif %}"
    )
    return source.replace("\n", "{{ '\\n' }}").replace("{{{", "{{ '{' }}{{")


INVENTED_SYNTAXES = {
    "other keys": {"call": '<<{"n": INDEX, "fn": "NAME", "input": ARGUMENTS}>>'},
    "sorted keys": {"call": '<use>{"arguments": ARGUMENTS, "name": "NAME"}</use>'},
    "wrapped object": {"call": f'<act>{{"type": "function", "function": {OBJECT}}}</act>'},
    "plain words": {"call": "Action: NAME\nAction Input: ARGUMENTS", "separator": "\n"},
    "fenced": {"call": "```tool NAME\nARGUMENTS\n```", "separator": "\n\n"},
    "name as tag": {"call": "<NAME>ARGUMENTS</NAME>", "prefix": "<calls>", "suffix": "</calls>"},
    "key as tag": {"call": '<run tool="NAME">ARGUMENTS</run>', "member": "<KEY>VALUE</KEY>"},
    "brackets": {"call": "[CALL]NAME[BEGIN]ARGUMENTS[END]", "member": "[K]KEY[V]VALUE[/V]"},
    "typed": {"call": "<f n='NAME'>\nARGUMENTS</f>", "member": "<p k='KEY' text='IS_STRING'>VALUE</p>\n"},
    "non-ASCII": {"call": "«NAME»ARGUMENTS«fin»", "prefix": "«outils»", "separator": "·"},
}


@pytest.mark.parametrize("name", INVENTED_SYNTAXES)
def test_a_syntax_that_no_model_has_is_inferred(name):
    patterns = INVENTED_SYNTAXES[name]
    source = make_template(**patterns, reasoning="<ponder>{{ m.reasoning_content }}<decide/>")
    output = write_calls(**patterns)
    if name == "sorted keys":  # the grammar puts the name first, so that the arguments can depend on it
        assert parse_parts(run_template(source, outputs=[output])[0]) == get_expected_calls(output)
    else:
        check_calls(source, output, "<ponder>Hm.<decide/>")


def test_json_inside_the_tags_of_another_syntax_is_a_call():
    source = make_template("<tool_call><fn=NAME>ARGUMENTS</fn></tool_call>", "<key=KEY>VALUE</key>")
    assert parse_parts(run_template(source, outputs=[HERMES])[0]) == get_expected_calls(HERMES)


def test_the_end_of_a_turn_is_no_call_where_it_also_opens_one():
    source = make_template(f"<|stop|><|role|>call<|text|>{OBJECT}")
    assert run_template(source, outputs=["Yes.<|stop|>\n"]) == ["|content:Yes."]


def test_compound_tags_and_empty_content_before_calls():
    def wrap(name, text, attributes=""):
        return f"<|open|>{name}{attributes}<|sep|>{text}<|close|>{name}<|sep|>"

    patterns = {
        "call": wrap("call", "ARGUMENTS", ' tool="NAME"'),
        "member": wrap("argument", "VALUE", ' key="KEY"'),
        "prefix": "<|open|>tools<|sep|>",
        "suffix": "<|close|>tools<|sep|>",
    }
    end = "<|close|>message<|sep|>"
    source = make_template(**patterns, reasoning=wrap("think", "{{ m.reasoning_content }}"))
    source = source.replace("{{ m.content }}", wrap("response", "{{ m.content }}"))
    source = source.replace("<|stop|>", end + "<|stop|>")
    check_calls(source, wrap("response", "") + write_calls(**patterns) + end, wrap("think", "Hm."))
    outputs = [wrap("response", "Yes."), wrap("response", "Yes.") + end]
    assert run_template(source, outputs=outputs) == ["|content:Yes."] * 2


def test_a_header_that_the_template_indents_differently_is_not_part_of_a_call():
    source = make_template(f"<use>{OBJECT}</use>").replace("prompt %}", "prompt %}  ")
    check_calls(source, write_calls(f"<use>{OBJECT}</use>"))


def test_a_template_that_requires_past_reasoning_is_inferred():
    check = "{% if m.role == 'assistant' and m.reasoning is undefined %}{{ raise_exception('?') }}{% endif %}"
    source = make_template(f"<use>{OBJECT}</use>").replace("{{ m.content }}", check + "{{ m.content }}")
    check_calls(source, write_calls(f"<use>{OBJECT}</use>"))


def test_python_calls_are_inferred():
    member = "KEY={{ value | tojson }}{{ '' if loop.last else ', ' }}"
    source = make_template("NAME(ARGUMENTS)", member, "[", ", ", "]")
    check_calls(source, PYTHON)
    texts = ["A [list]", "[get_weather(days='2')]"]
    assert run_template(source, tools=make_tools(strict=True), texts=texts) == ["|content:A [list]", None]


def test_a_template_that_prints_ids_in_place_of_names_is_inferred():
    call = "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>"
    check_calls(
        make_template(call, "", "<|tool_calls_section_begin|>", "", "<|tool_calls_section_end|>"), KIMI
    )


def test_a_syntax_that_loses_information_needs_a_parser_name():
    source = make_template("<tool_call>NAME ARGUMENTS</tool_call>", "VALUE ")
    assert "--tool-call-parser" in run_template(source, outputs=[])["error"]
    assert run_template(source, tools=[], outputs=["Hi"]) == ["|content:Hi"]
    check_calls(source, HERMES, tool_parser="hermes")


@pytest.mark.parametrize("token, output", [("<|tool_call_start|>", LFM), ("<tool_call>", None)])
def test_a_token_of_only_one_known_syntax_identifies_it(token, output):
    source = "{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    model = {"type": "BPE", "vocab": {token: 0}, "merges": []}
    tokenizer = json.dumps({"decoder": {"type": "Fuse"}, "model": model})
    if output:
        check_calls(source, output, tokenizer=tokenizer)
    else:
        assert "--tool-call-parser" in run_template(source, outputs=[], tokenizer=tokenizer)["error"]


def get_model_output(model):
    return look_up(CALL_OUTPUTS, ROOT / f"{model}.jinja")


MINIMAX = write_invoke_calls("", "minimax:tool_call")
FUNCTION_GEMMA = (
    GEMMA.replace("<|tool_call>", "<start_function_call>")
    .replace("<tool_call|>", "<end_function_call>")
    .replace('<|"|>', "<escape>")
)
OLMO = PYTHON[1:-1].replace("), ns.clock", ")\nns.clock")
OBJECT_LIST = write_calls(OBJECT, "[", ", ", "]")
PARSER_OUTPUTS = {
    "hermes granite4 ernie45 qwen3_json": HERMES,
    "qwen3_coder qwen3_xml step3p5": get_model_output("qwen3-coder"),
    "llama3_json llama4_json": get_model_output("llama-3.1"),
    "mistral": get_model_output("mistral-nemo"),
    "openai": get_model_output("gpt-oss"),
    "glm45": get_model_output("GLM-4.6").lstrip(),
    "glm47": get_model_output("GLM-4.7"),
    "deepseek_v3": get_model_output("deepseek-r1"),
    "deepseek_v31": get_model_output("DeepSeek-V3.1"),
    "deepseek_v32": get_model_output("DeepSeek-V3.2"),
    "deepseek_v4": get_model_output("DeepSeek-V4"),
    "kimi_k2": KIMI,
    "seed_oss": get_model_output("Seed"),
    "minimax_m2": MINIMAX,
    "gemma4": GEMMA,
    "functiongemma": FUNCTION_GEMMA,
    "pythonic llama4_pythonic": PYTHON,
    "lfm2": LFM,
    "olmo3": f"<function_calls>{OLMO}</function_calls>",
    "granite": get_model_output("granite"),
    "granite-20b-fc": write_calls(f"<function_call> {OBJECT}", separator="\n"),
    "internlm": write_calls(
        '<|action_start|><|plugin|>\n{"name": "NAME", "parameters": ARGUMENTS}<|action_end|>', count=1
    ),
    "jamba hunyuan_a13b": f"<tool_calls>{OBJECT_LIST}</tool_calls>",
    "longcat": HERMES.replace("tool_call>", "longcat_tool_call>"),
    "phi4_mini_json": f"functools{OBJECT_LIST}",
    "xlam": OBJECT_LIST,
}
PARSER_NAMES = {name: output for names, output in PARSER_OUTPUTS.items() for name in names.split()}


@pytest.mark.parametrize("parser", PARSER_NAMES)
def test_a_parser_name_overrides_the_template(parser):
    check_calls(make_template(**INVENTED_SYNTAXES["brackets"]), PARSER_NAMES[parser], tool_parser=parser)


@pytest.mark.parametrize(
    "parser, content, output",
    [
        ("minimax_m2", "So.", re.sub('name="(.*?)"', r"name='\1'", MINIMAX)),
        ("minimax_m2", "", re.sub('name="(.*?)"', r"name=\1", MINIMAX)),
        (
            "functiongemma",
            "So.",
            write_calls(
                "<start_function_call>call:NAME{ARGUMENTS}<end_function_call>",
                member="KEY:<escape>VALUE<escape>,",
            ).replace(",}", "}"),
        ),
        ("olmo3", "", OLMO),
        ("internlm", "So.", write_calls(f"<|action_start|><|plugin|>{OBJECT}<|action_end|>", count=1)),
        ("granite-20b-fc", "So.", write_calls(f"<function_call>{OBJECT}")),
        ("phi4_mini_json", "So.", f" functools{OBJECT_LIST}"),
        ("xlam", "So.", f"\n```json\n{OBJECT_LIST}\n```"),
        ("xlam", "", f"```\n{OBJECT_LIST}\n```"),
        ("xlam", "So.", f"[TOOL_CALLS]{OBJECT_LIST}"),
        ("xlam", "So.", f"<tool_call>{OBJECT_LIST}</tool_call>"),
    ],
    ids=lambda value: value[:16],
)
def test_a_parser_name_reads_the_variants_that_vllm_reads(parser, content, output):
    source = make_template(**INVENTED_SYNTAXES["brackets"])
    [transcript] = run_template(source, outputs=[content + output], tool_parser=parser)
    assert parse_parts(transcript) == [("content", content)] * bool(content) + get_expected_calls(output)


@pytest.mark.parametrize("text, expected", [("2", 2), ("two, or 3", "two, or 3"), ("", "")])
def test_a_quoted_value_that_cannot_be_a_string_is_json_if_it_parses(text, expected):
    output = f'<|tool_call>call:get_weather{{days:<|"|>{text}<|"|>,code:<|"|>7<|"|>}}<tool_call|>'
    [transcript] = run_template(make_template(OBJECT), outputs=[output], tool_parser="gemma4")
    assert parse_parts(transcript)[1] == ("arguments", {"days": expected, "code": "7"})


def test_a_parser_name_without_a_syntax_keeps_the_template_s():
    patterns = INVENTED_SYNTAXES["brackets"]
    check_calls(make_template(**patterns), write_calls(**patterns), tool_parser="hf", reasoning_parser="hf")


@pytest.mark.parametrize(
    "key, flag", [("tool_parser", "--tool-call-parser"), ("reasoning_parser", "--reasoning-parser")]
)
def test_an_unknown_parser_name_is_an_error(key, flag):
    error = run_tools_driver(**{key: "hermez"})["error"]
    assert error.startswith(f"{flag}: 'hermez' is not one of") and error.endswith("step5")
