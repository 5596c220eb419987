"""Read what a run starts from: a stored model, its tokenizer and the data."""

from rwkvtrain.base import console
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.settings import Settings
from rwkvtrain.data import chat_form, loading, training_data
from rwkvtrain.data.loading import ModelVocabulary
from rwkvtrain.data.tokenization.added_tokens import ExtendedTokenizer
from rwkvtrain.data.training_data import TrainingData
from rwkvtrain.evaluation import teachers
from rwkvtrain.models.io import weights
from rwkvtrain.models.io.stored import StoredModel
from rwkvtrain.training import ref_logps_store, resume
from rwkvtrain.training.checkpoint import Checkpoint
from rwkvtrain.training.resolve import ModelMetadata


def read_stored(settings: Settings, resume_from: Checkpoint | None) -> StoredModel | None:
    """The checkpoint's weights, or else those of --load_model, mapped from their files."""
    if resume_from:
        return resume.read_weights(settings, resume_from)
    if not settings.load_model:
        return None
    stored = weights.read_model(settings.load_model, settings.base_model)
    as_today = stored.in_form(stored.text_form.renewed())
    if (
        as_today.tokenizer
        and as_today.tokenizer.start_of_document
        and not stored.text_form.adds_bos
    ):
        console.warn(
            f"{stored.name} was trained without BOS by an earlier release. This run adds it, as "
            "the tokenizer says, so its first losses may be higher."
        )
    return as_today


def metadata_of(stored: StoredModel) -> ModelMetadata:
    return ModelMetadata(
        stored.spec, stored.ctx_len, stored.adapter if stored.standalone_adapter else None
    )


def load_data(
    settings: Settings,
    model_vocabulary: ModelVocabulary | None,
    resume_from: Checkpoint | None,
    teacher: ModelVocabulary | None = None,
) -> tuple[ExtendedTokenizer, TrainingData]:
    """`model_vocabulary` is what a stored model says of its tokenizer."""
    if resume_from and model_vocabulary and model_vocabulary.tokenizer:
        resume.check_tokenizer(settings, model_vocabulary.tokenizer, resume_from)
        extended_tokenizer = ExtendedTokenizer(chat_form.dated(model_vocabulary.tokenizer))
    else:
        if teacher and teachers.lends_tokenizer(settings):
            tokenizer = teachers.tokenizer_of(settings, teacher)
        else:
            tokenizer = loading.choose_tokenizer(settings.data, model_vocabulary)
        tokenizer = chat_form.for_new_run(settings.data, tokenizer)
        extended_tokenizer = loading.with_added_tokens(
            settings.data, tokenizer, has_model=bool(model_vocabulary)
        )
        if teacher:
            teachers.check_tokens(settings, extended_tokenizer.tokenizer, model_vocabulary, teacher)
    embedding_size_needed = extended_tokenizer.embedding_size_needed(
        model_vocabulary.size if model_vocabulary else None
    )
    if teacher:
        embedding_size_needed = min(embedding_size_needed or teacher.size, teacher.size)
    recorded = resume.recorded_data(settings, resume_from) if resume_from else None
    with resume.inheritance_explained(settings):
        data = training_data.load(
            settings.data, extended_tokenizer.tokenizer, embedding_size_needed, recorded
        )
    if resume_from:
        resume.check_data(data.fingerprints, settings, resume_from)
    if resume_from and settings.declaration.needs_reference:
        ref_logps_store.check_resumable(data, resume_from)
    if teacher and data.first_chat and not resume_from:
        name = settings.teacher_model or ""
        teachers.say_if_chats_differ(name, extended_tokenizer.tokenizer, teacher)
    return extended_tokenizer, data


def read_teacher(settings: Settings, resume_from: Checkpoint | None) -> StoredModel | None:
    if not (settings.teacher_model and resume_from):
        return teachers.read(settings)
    try:
        teacher = teachers.read_version(settings, resume_from.identity.data.get("teacher_model"))
    except UserError as error:
        if "teacher_model" not in settings.inherited:
            raise
        raise UserError(f"{error} It is the run's teacher: pass its new place.") from None
    if not teacher:
        raise resume.other_teacher(settings.teacher_model, resume_from)
    return teacher
