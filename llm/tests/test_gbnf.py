"""GBNF grammars mean here what they do in llama.cpp."""

import pytest

from opdock import InputError
from opdock_llm.chat.demands import Demands
from opdock_llm.chat.gbnf import Gbnf

from .serving.replies import rest_after


def allows(grammar, text):
    return rest_after(Demands(pattern=Gbnf.parse(grammar)).text_grammar(), text) == ""


@pytest.mark.parametrize("recursion", ["", '| "~" root'], ids=["regular", "recursive"])
@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ('word "s"\nword ::= [a-z]+', "owls", "owl"),
        ('"a" "bc" | "ab" "d"', "abc", "abcd"),
        (r'"\x41\u00e9\U0001F989\"\\\n/"', 'Aé🦉"\\\n/', "A"),
        (r"[^\]a-c\n-] [&&~~/^[-]+", "d&~/^[-", "-&"),
        ("[ぁ-ゟ] .", "の\n", "カa"),
        ('"a"{2} "b"{1,} "c"{ 0, 2 } "d"{0}', "aabbbcc", "aabccc"),
        ('( # One.\n "a" |\n ) "#"? |\n "b"', "#", "a##"),
        ('Two two\nTwo ::= "a"\ntwo ::= | "b" start\nstart ::= "c"', "abc", "ab"),
    ],
)
def test_a_grammar_allows_just_its_texts(body, good, bad, recursion):
    first, _, rest = body.partition("\n") if "::=" in body else (body, "", "")
    grammar = f"# A comment.\nroot ::= {first} {recursion}\r\n{rest}"
    assert (allows(grammar, good), allows(grammar, bad)) == (True, False)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("", "no rule named root"),
        ('"a"', "must start with a name"),
        ("root ::= a", "does not define"),
        ("root ::= 'a'", 'line 1: "\'" is out of place'),
        ('\nroot ::= "a', "line 2: '\"' is not closed"),
        ('root ::= ("a"', "parenthesis is not closed"),
        ("root ::= *", "follows nothing"),
        (r'root ::= "\q"', "no escape"),
        (r"root ::= [\ud800]", "no character"),
        ("root ::= [z-a]", "wrong order"),
        ('root ::= "a"{3,2}', "must be in order"),
        ('root ::= "a"{99999}', "at most 10,000"),
        ("root ::= !<think>*", "tokens such as"),
        ("root ::= " + "(" * 99, "nested more than"),
        ("".join(f'r{n} ::= "a"\n' for n in range(1001)), "at most 1,000 rules"),
        ("".join(f'r{n} ::= (("a"))\n' for n in range(900)), "more than 2,500 rules and levels"),
        (" " * 200_000, "at most 131,072 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammar, cause):
    with pytest.raises(InputError, match=cause.replace("(", r"\(")):
        Gbnf.parse(grammar)


SAMPLES = {
    "arithmetic": ("1+a*(b-2)=x\n", "1+=2\n"),
    "c": ("int main(int a){while(a<3){a = f(a, 1);}return a+1;}", "int main({}"),
    "chess": ("1. e4 e5\n2. Nf3 O-O+\n", "1. e9 e5\n"),
    "english": ("Hello there, world!", "héllo"),
    "japanese": ("こんにちは 世界。", "hello"),
    "json": ('{"a": [1.5e3, true, "\\u00e9"],\n  "b": {}}', '{"a": 01}'),
    "json_arr": ('[\n{"a": 1},\n2]', "[1]"),
    "list": ("- one\n- two\n", "- one\ntwo\n"),
}


@pytest.mark.slow
def test_the_grammars_that_come_with_llama_cpp(llama_cpp_source):
    paths = {path.stem: path for path in (llama_cpp_source / "grammars").glob("*.gbnf")}
    assert paths.keys() == SAMPLES.keys()
    for name, (good, bad) in SAMPLES.items():
        grammar = paths[name].read_text()
        assert (name, allows(grammar, good), allows(grammar, bad)) == (name, True, False)
