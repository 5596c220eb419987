"""Real English that needs no download: the language reference that ships with Python."""

import sys
from pydoc_data import topics


def english_text() -> str:
    # Several topics share paragraphs; keeping each once keeps held-out text unseen.
    paragraphs = (part for _, text in sorted(topics.topics.items()) for part in text.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


if __name__ == "__main__":
    sys.stdout.buffer.write(english_text().encode())
