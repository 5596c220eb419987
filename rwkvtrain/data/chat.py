"""Conversations as text, with the assistant's turns marked for the loss."""

from rwkvtrain.data.documents import Conversation
from rwkvtrain.data.tokenizers import HuggingFaceTokenizer, Segments, Tokenizer
from rwkvtrain.errors import UserError, first_line

Messages = list[dict[str, str]]


def render(conversation: Conversation, tokenizer: Tokenizer) -> Segments:
    """Through the tokenizer's chat template, or else in RWKV's User/Assistant form."""
    if not tokenizer.chat_template:
        return rwkv_form(conversation.messages)
    messages, where = conversation.messages, conversation.where
    whole = _apply(tokenizer, messages, where)
    segments: Segments = []
    done = 0
    for index, message in enumerate(messages):
        if not is_answer(message):
            continue
        asked = _apply(tokenizer, messages[:index], where, ask=True) if index else ""
        answered = _apply(tokenizer, messages[: index + 1], where)
        if asked and whole.startswith(asked) and whole.startswith(answered):
            start, end = len(asked), len(answered)
        else:
            start, end = _locate(tokenizer, messages, index, whole, where)
        segments += [(whole[done:start], False), (whole[start:end], True)]
        done = end
    return [*segments, (whole[done:], False)]


def ask(question: str, tokenizer: Tokenizer) -> str:
    """The text after which a model that was tuned on `render` gives its answer."""
    messages = [{"role": "user", "content": question}]
    if tokenizer.chat_template:
        return _apply(tokenizer, messages, "--prompt", ask=True)
    return "".join(text for text, _ in rwkv_form(messages)) + "Assistant:"


def is_answer(message: dict[str, str]) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip())


def rwkv_form(messages: Messages) -> Segments:
    segments: Segments = []
    for message in messages:
        segments.append((f"{message['role'].capitalize()}:", False))
        segments.append((f" {message['content'].strip()}\n\n", is_answer(message)))
    return segments


def _locate(
    tokenizer: Tokenizer, messages: Messages, index: int, whole: str, where: str
) -> tuple[int, int]:
    """An answer's place, for templates that write a turn differently when it is the last."""
    marker = "\ue000"
    marked = [*messages[:index], messages[index] | {"content": marker}, *messages[index + 1 :]]
    before, found, after = _apply(tokenizer, marked, where).rpartition(marker)
    if not (found and whole.startswith(before) and whole.endswith(after)):
        raise UserError(
            f"{where}: the chat template does not show where an answer starts and ends. "
            "Pass a copy of tokenizer.json alone as --tokenizer, to use the User/Assistant form."
        )
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    end_mark = tokenizer.special_tokens.get("eos_token", "")
    return len(before), len(whole) - len(after.removeprefix(end_mark))


def _apply(tokenizer: Tokenizer, messages: Messages, where: str, ask: bool = False) -> str:
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    try:
        return tokenizer.templating.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=ask
        )
    except Exception as error:  # templates raise what they like
        raise UserError(
            f"{where}: the tokenizer's chat template refuses this conversation "
            f"({first_line(error)}). Mend or remove it."
        ) from None
