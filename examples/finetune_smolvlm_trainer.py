"""The data and the model of finetune_smolvlm.py, through the transformers Trainer.

python examples/finetune_smolvlm_trainer.py
"""

from finetune_smolvlm import load_data, load_model, parse_arguments
from transformers import Trainer, TrainingArguments


def main(options):
    train_set, test_set = load_data(options)
    model, _ = load_model()
    arguments = TrainingArguments(
        output_dir=options.folder / "trainer",
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        remove_unused_columns=False,  # the collator needs every key of a sample
    )
    trainer = Trainer(model, arguments, train_set.processor.collator(), train_set, test_set)
    trainer.train()
    return trainer.evaluate()["eval_loss"]


if __name__ == "__main__":
    print(f"validation loss {main(parse_arguments()):.3f}")
