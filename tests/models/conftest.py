import functools

import numpy as np
import pytest

from jaxcube import models
from tests.models import tiny


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tiny.write(tmp_path_factory.mktemp("model") / "小 model")
    (folder / "LICENSE").write_text("Free for all.")
    (folder / "pytorch_model.bin").write_text("A pickle, for all that anyone knows.")
    return folder


@pytest.fixture(scope="session")
def tokens():
    return np.random.default_rng(1).integers(tiny.WORDS, size=(4, tiny.LENGTH))


@pytest.fixture(scope="session")
def text(tmp_path_factory, tokens):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n".join(map(tiny.as_words, tokens)), encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.fixture(scope="session")
def quantized(model, tmp_path_factory):
    @functools.cache
    def result(scheme="w4a4"):
        return models.quantize(model, tmp_path_factory.mktemp(scheme), scheme=scheme, **tiny.QUICK)

    return result
