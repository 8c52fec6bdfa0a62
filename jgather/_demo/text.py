"""Real English text as token ids, from the language reference that ships with Python."""

import re
from pydoc_data.topics import topics

import numpy as np


def english_words() -> list[str]:
    return re.findall(r"[a-z]+|[.,;:]", " ".join(topics.values()).lower())


def english_ids() -> np.ndarray:
    """The text's words in order, each as its place in the sorted vocabulary."""
    return np.unique(english_words(), return_inverse=True)[1].astype(np.int32)
