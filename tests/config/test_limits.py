"""A config that would take for ever, or all of memory, is refused. None of these would end otherwise."""

from pathlib import Path

import pytest

import mlrun
from mlrun.config.schema import load_config
from mlrun.sweep.planning import make_plan


def doubling(reference, more=""):
    """Each of 18 values has nine references to the one before."""
    lines = (f"  a{n + 1}: {reference.replace('@', f'a{n}') * 9}\n" for n in range(18))
    return f"vars:\n  a0: x\n{more}{''.join(lines)}"


FILES = {
    "aliases": "vars:\n  a0: &a0 [1, 1]\n"
    + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
    "merges": "vars:\n  a0: &a0 {}\n" + "".join(f"  a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(28)),
    "long aliases": f"vars:\n  a: &a {'x' * 500_000}\n  b: [{'*a, ' * 10_000}]",
    "alias circle": "vars: &a [*a]",
    "depth": "vars: " + "[" * 400_000 + "]" * 400_000,
    "block depth": "vars:\n" + "- " * 400_000,
    "values": "tags: [" + "a," * 400_000 + "]",
    "size": "#" * 2**21,
    "references": doubling("${vars.@}"),
    "relative references": doubling("${.@}"),
    "indexed references": doubling("${vars[@]}"),
    "selected references": doubling("${oc.select:vars.@,none}"),
    "computed references": doubling("${${vars.here}.@}", "  here: vars\n"),
    "unknown references": doubling("${${oc.env:ABSENT,vars}.@}"),
    "nested references": "vars: {a: '" + "${" * 500 + "}" * 500 + "'}",
    "long references": "vars: {a: '${seed}" + " a" * 400_000 + "'}",
    "long results": f"vars: {{a: {'x' * 500_000}, b: '{'${vars.a}' * 1_000}'}}",
    "package": "# @package " + "a." * 400 + "a\ndefaults: [_self_]\nb: 1",
    "own defaults": "defaults: [other]",
    "own experiment": "experiment: again",
    "own option": "model: again",
    "many defaults": "defaults: [d0]",
}


@pytest.mark.parametrize("name", FILES)
def test_a_file(project, name):
    beside = {
        "other": "defaults: [another]",
        "another": "defaults: [other@a, other@b]",
        "experiment/again": "experiment: again",
        "model/again": "# @package _global_\noptimizer: again",
        "optimizer/again": "# @package _global_\nmodel: again",
        **{f"d{n}": f"defaults: [d{n + 1}@a, d{n + 1}@b]" for n in range(25)},
        "d25": "a: 1",
    }
    for stem, text in {"my": FILES[name], **beside}.items():
        Path(stem).parent.mkdir(exist_ok=True)
        Path(f"{stem}.yaml").write_text(text)
    with pytest.raises(mlrun.InputError, match=r"Simplify|Flatten|larger than|Break the chain") as refusal:
        load_config("my.yaml")
    assert len(str(refusal.value)) < 400


def test_references_that_only_look_endless_are_followed(project):
    Path("my.yaml").write_text(
        "vars:\n  size: s\n  sizes: {s: 4, l: '${vars.alias.s}'}\n  alias: ${vars.sizes}\n"
        "  a: ${vars.sizes.${vars.size}}\n  b: ${vars.${oc.env:ABSENT,size}}\n  c: \\${vars.c}"
    )
    found = load_config("my.yaml")[0].vars
    assert (found["a"], found["b"], found["c"], found["alias"]) == (4, "s", "${vars.c}", {"s": 4, "l": 4})


@pytest.mark.parametrize(
    "argument", ["vars.a=" + "[" * 5_000 + "]" * 5_000, "vars.a=" + "x" * 30_000, "vars" + ".a" * 5_000 + "=1"], ids=len
)
def test_an_override(argument):
    with pytest.raises(mlrun.InputError, match=r"nested more than 32|longer than 20,000"):
        load_config(None, [argument])


@pytest.mark.parametrize(
    "space",
    [
        "range(100000000000000000)",
        "range(0,1,1e-300)",
        "shuffle(range(1000000000000))",
        "sort(range(1000000000000),reverse=true)",
        "int(range(0.0,1e15))",
    ],
)
def test_a_sweep(project, space):
    with pytest.raises(mlrun.InputError, match="the limit is 10,000"):
        make_plan(None, [f"vars.a={space}"])
