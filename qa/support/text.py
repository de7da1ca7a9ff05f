"""A small tokenizer, trained on the spot."""

CAPTIONS = [
    "a photo of a cat",
    "",
    "two dogs run on the beach at dawn " * 3,
    "Ünïcode café 猫 🐈",
    "a",
    "the <end> of it",
]


def tokenizer(dropout=None):
    """Byte-level BPE, which puts <start> and <end> around a text as CLIP's does. <pad> is 2."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

    made = Tokenizer(models.BPE(dropout=dropout))
    made.pre_tokenizer = pre_tokenizers.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<start>", "<end>", "<pad>"]
    trainer = trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    made.train_from_iterator(CAPTIONS, trainer)
    made.post_processor = processors.TemplateProcessing(
        "<start> $A <end>", special_tokens=[("<start>", 0), ("<end>", 1)]
    )
    return made
