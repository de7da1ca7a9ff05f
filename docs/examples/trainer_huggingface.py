"""Train an image classifier with Hugging Face's Trainer, which shards the pipeline and resumes it in mid-epoch.

python trainer_huggingface.py [ROOT] [--output FOLDER] [--resume FOLDER/checkpoint-N]
torchrun --nproc-per-node=2 trainer_huggingface.py ROOT
"""

import argparse
import tempfile
from pathlib import Path

import sample_data
import torch
import transformers

from pipeflow import fn, pipeline_def
from pipeflow.plugin.pytorch import Loader


@pipeline_def(batch_size=16, seed=0)
def labelled_images(folder, training):
    jpegs, labels = fn.readers.file(file_root=folder, random_shuffle=training)
    images = fn.decoders.image(jpegs)
    if training:
        images = fn.random_resized_crop(images, size=(32, 32), random_area=(0.5, 1))
    else:
        images = fn.resize(images, size=(32, 32))
    pixels = fn.crop_mirror_normalize(images, mean=128, std=64)
    return {"pixel_values": pixels, "labels": fn.cast(labels[0], dtype=torch.int64)}


class Trainer(transformers.Trainer):
    """Takes loaders in place of data sets."""

    def get_train_dataloader(self):
        return self.accelerator.prepare(self.train_dataset)

    def get_eval_dataloader(self, eval_dataset=None):
        return self.accelerator.prepare(eval_dataset or self.eval_dataset)


def accuracy(results):
    return {"accuracy": (results.predictions.argmax(1) == results.label_ids).mean(), "images": len(results.label_ids)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", type=Path, help="a folder with train/CLASS and val/CLASS")
    parser.add_argument("--output", help="where to keep checkpoints")
    parser.add_argument("--resume", help="a checkpoint to go on from")
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    root = options.root or sample_data.make("images")
    train, val = Loader(labelled_images(root / "train", True)), Loader(labelled_images(root / "val", False))

    transformers.set_seed(0)
    shape = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"}
    config = transformers.ResNetConfig(num_labels=len(train.pipe.class_names), **shape)
    model = transformers.ResNetForImageClassification(config)
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"num_train_epochs": options.epochs, "learning_rate": 0.01, "save_steps": 60, "report_to": []}
        arguments = transformers.TrainingArguments(
            options.output or scratch, use_cpu=not torch.cuda.is_available(), **settings
        )
        trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=val, compute_metrics=accuracy)
        trainer.train(resume_from_checkpoint=options.resume)
        scores = trainer.evaluate()
        trainer.save_model()
    trainer.accelerator.print(f"accuracy {scores['eval_accuracy']:.1%} on {scores['eval_images']} images")


if __name__ == "__main__":
    main()
