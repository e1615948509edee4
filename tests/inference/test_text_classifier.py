"""A transformers classifier, from a CSV file to predictions and to a folder that `pipeline` takes."""

import os
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, BertConfig, BertModel, BertTokenizer, pipeline

import mlrun

EXAMPLE = Path(__file__).parents[2] / "examples/finetune/config.yaml"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rain", "goal", "soup", "a", "b", "c", "d"]
TEXTS = ["rain a", "soup", "goal b c"]
OWN = """
from tickets import tickets

def data(**instead):
    return tickets("words", "mine.csv") | instead
"""


def said(result):
    return " ".join(result.stderr.split())


@pytest.fixture
def train(project):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **sizes)).save_pretrained("base")
    for folder, words in {"base": WORDS, "words": WORDS[:5] + WORDS[:4:-1]}.items():
        BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    topics = {"rain": "weather", "goal": "sport", "soup": "food"}
    rows = [f"{word} {other},{topic}" for word, topic in topics.items() for other in "abcd"]
    Path("mine.csv").write_text("\n".join(["text,label", *rows]), encoding="utf-8-sig")
    Path("own.py").write_text(OWN)
    short = ["vars.checkpoint=base", "data={_target_: own.data}", "trainer.batch_size=4", "trainer.max_steps=3"]
    return lambda *settings: mlrun.train(EXAMPLE, [*short, *settings])


def export(cli, run, out="out"):
    return said(cli("export", run.id, "--out", out, "--format", "pretrained"))


def vocabulary(folder):
    return AutoTokenizer.from_pretrained(folder).get_vocab()


def test_the_export_answers_as_the_run_does_with_its_own_tokenizer_and_class_names(cli, train):
    run, umask = train(), os.umask(0o027)
    try:
        export(cli, run)
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").iterdir()} == {0o640}
    tokens = AutoTokenizer.from_pretrained("words")(TEXTS, padding=True, return_tensors="np")
    model, classify = mlrun.load(run), pipeline("text-classification", "out", device="cpu")
    assert classify.model.config.label2id == {"food": 0, "sport": 1, "weather": 2}
    answers = classify(TEXTS)
    assert [each["label"] for each in answers] == model.predict(tokens).tolist()
    assert [each["score"] for each in answers] == pytest.approx(model.predict_proba(tokens).max(1), abs=1e-5)

    np.savez("numbered.npz", **tokens, y=[2, 0, 1])
    np.savez("named.npz", **tokens, y=["weather", "food", "sport"])
    assert '"p_food","p_sport","p_weather"' in cli("predict", run.id, "named.npz").stdout
    numbered, named = (cli("eval", run.id, name, "--json")["metrics"] for name in ("numbered.npz", "named.npz"))
    assert numbered == named

    assert "Tokenize the text" in said(cli("predict", run.id, "mine.csv", status=2))
    with pytest.raises(mlrun.InputError, match="Tokenize the text"):
        model.predict(TEXTS)
    Path("mine.csv").unlink()
    assert "cannot be made again" in export(cli, run)


def test_without_a_returned_tokenizer_the_export_has_the_checkpoints_or_keeps_the_users(cli, train):
    run = train("data.tokenizer=null", "data.classes=null")
    for _ in range(2):
        assert "has the BertTokenizer of base" in export(cli, run)
    assert vocabulary("out") == vocabulary("base")
    AutoTokenizer.from_pretrained("words").save_pretrained("out")
    for _ in range(2):
        assert "keeps the tokenizer" in export(cli, run)
    assert vocabulary("out") == vocabulary("words") != vocabulary("base")
    for path in Path("base").glob("tokenizer*"):
        path.unlink()
    assert 'run tokenizer.save_pretrained("bare")' in export(cli, run, "bare")
    assert not list(Path("bare").glob("tokenizer*"))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("loss=model", "remove `loss: model`"),
        ("data.classes=[a,b]", "needs 3 names"),
        ("data.classes=[a,b,a]", "different names"),
        ("data.classes=abc", "different names"),
        ("data.tokenizer=base", "must have save_pretrained"),
    ],
)
def test_mistakes_are_explained(train, setting, message):
    with pytest.raises(mlrun.InputError, match=message):
        train(setting)
