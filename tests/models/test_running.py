"""`eval` and `generate`."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from jaxcube import models
from jaxcube.models._folder import open_model
from jaxcube.models._generate import _pieces
from jaxcube.models._text import Tokenizer as OurTokenizer
from jaxcube.models._text import cut_windows
from tests.learn.compiling import quick_compiles  # noqa: F401
from tests.models import tiny


def log_probabilities(folder, tokens):
    logits = np.float64(models.logits(folder, tokens))
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_perplexity_and_kl_follow_their_definitions(quantized, model, tokens, text):
    own, wanted = (log_probabilities(each, tokens) for each in (quantized().folder, model))
    chosen = np.take_along_axis(own[:, :-1], tokens[:, 1:, None], -1)
    kl = (np.exp(wanted) * (wanted - own)).sum(-1).mean()
    quality = models.eval(quantized().folder, text, against=model, length=tiny.LENGTH)
    assert quality == pytest.approx((np.exp(-chosen.mean()), kl, 4, tiny.LENGTH), rel=1e-4)
    assert models.eval(model, text, length=tiny.LENGTH).kl is None


def test_windows_open_equal_stretches_of_a_long_text(model):
    text = "".join(f"w{i} " for i in range(100, 200))
    windows = cut_windows(OurTokenizer(open_model(model)), text, 4, 3, 4)
    np.testing.assert_array_equal(windows, np.c_[120:200:20] + np.arange(3))


def test_a_four_bit_cache_costs_little(quantized, model, text):
    def kl(folder, **options):
        return models.eval(folder, text, against=model, length=tiny.LENGTH, **options).kl

    assert 0 < kl(model, kv_bits=4) < 0.05
    eight = quantized("w8a8").folder
    assert 2 * kl(eight) < kl(eight, kv_bits=4) < kl(model, kv_bits=4)


@pytest.mark.parametrize("kv_bits", [None, 4])
def test_the_cache_changes_no_token(tmp_path, kv_bits):
    sliding = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    model, prompt = tiny.write(tmp_path, **sliding), [*range(1, 25)]
    words = models.generate(model, tiny.as_words(prompt), kv_bits=kv_bits).split()
    tokens = prompt + [int(word[1:]) for word in words]
    assert len(tokens) == 64  # the end of the context
    likeliest = models.logits(model, tokens, kv_bits=kv_bits).argmax(1)
    assert tokens[len(prompt) :] == likeliest[len(prompt) - 1 : -1].tolist()


def test_templates_stop_tokens_and_seeds(tmp_path):
    def answer(prompt, **options):
        return models.generate(tmp_path, prompt, max_tokens=6, **options)

    tiny.write(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("w7 {{ messages[0].content }} w8")
    words = answer("w5").split()
    assert words == answer("w7 w5 w8", chat=False).split() and len(words) == 6
    assert (
        answer("w5", temperature=1)
        == answer("w5", temperature=1)
        != answer("w5", temperature=1, seed=1)
    )
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [{words[3][1:]}]}}')
    assert answer("w5").split() == words[: words.index(words[3])]


def test_a_character_is_never_cut(tmp_path):
    letters = {letter: i for i, letter in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    by_bytes = Tokenizer(BPE(letters, []))
    by_bytes.pre_tokenizer, by_bytes.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    by_bytes.save(str(tiny.write(tmp_path) / "tokenizer.json"))
    prompt, answer = (by_bytes.encode(text).ids for text in ("你好", " 世界!"))
    assert [*_pieces(OurTokenizer(open_model(tmp_path)), prompt, iter(answer))] == [*" 世界!"]
