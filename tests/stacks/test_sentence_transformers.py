"""An embedding model, whose loss calls it once for each column of a batch."""

import pytest

from tests.cli.test_steps import found
from tests.helpers import macs
from tests.stacks.models import (
    INNER,
    PROJECTIONS,
    SIZES,
    TRAINING,
    WIDTH,
    dataset,
    text,
    tokenizer,
    work,
)

pytestmark = pytest.mark.stacks

POOLER = WIDTH * WIDTH  # BERT runs it, and mean pooling does not use its result


def encoder(length):
    return length * (PROJECTIONS + 2 * WIDTH * INNER + 2 * WIDTH * length)


@pytest.fixture
def library():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture
def model(library, tmp_path):
    import transformers

    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path / "bert")
    tokenizer().save_pretrained(tmp_path / "bert")
    return library.SentenceTransformer(str(tmp_path / "bert"), device="cpu")


@pytest.mark.parametrize("how", ["callback", "found"])
def test_training_on_pairs(library, model, tmp_path, how):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    from flopsx.integrations.transformers import FlopsxCallback

    callbacks = [FlopsxCallback()] * (how == "callback")
    trainer = library.SentenceTransformerTrainer(
        model,
        library.SentenceTransformerTrainingArguments(tmp_path, **TRAINING),
        dataset({"anchor": text(3), "positive": text(5)}),
        loss=MultipleNegativesRankingLoss(model),
        callbacks=callbacks,
    )
    profile = (
        (trainer.train() and callbacks[0].profile) if callbacks else found(trainer.train, skip=1)
    )
    assert work(profile) == (3, 12, 12 * 8)
    used = 12 * (encoder(3) + encoder(5) + 4 * WIDTH)  # each anchor is scored against 4 texts
    assert macs(profile.total)[:2] == (used + 24 * POOLER, 2 * used)
    assert not profile.run.evaluation
    assert [each.name.split(".")[-3] for each in profile.unused_parameters] == ["pooler"] * 2


def test_encoding(model):
    profile = found(lambda: model.encode([text(5)] * 12, batch_size=4))
    assert work(profile) == (3, 12, 60)
    assert macs(profile.total) == (12 * (encoder(5) + POOLER), 0, 0)
    assert profile.total.params == sum(each.numel() for each in model.parameters())
