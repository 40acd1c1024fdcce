"""Writes an export's model card. It has numbers and names from fixed lists, and so no path or text of the user's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.export.examples import has_added_unknown_word
from lm.model import LanguageModel, sizes
from lm.runs import model_folder
from lm.runs.experiment import OVERLAP
from lm.runs.figures import part_read
from lm.runs.model_folder import Description
from lm.runs.reading import read_run
from lm.system import package
from lm.text.languages import language_code
from lm.text.printing import markdown_table

_SHAPE = (
    *("layer", "num_layers", "cell", "hidden_size", "embedding_size", "block", "mlp", "conv"),
    *("head", "norm", "mlp_kind", "tied", "projection", "shortcut"),
)
_NAMES_IN_A_RECIPE = ("model.name", "model.optimizer", "model.schedule", "model.loss", "model.average")
_FIGURES = (
    "valid_ppl",
    "test_ppl",
    "valid_accuracy",
    "test_accuracy",
    "valid_bits_per_byte",
    "test_bits_per_byte",
    "steps",
    "epochs",
)

_CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [wordlm]
---

# A wordlm language model

It has {parameters:,} parameters and a vocabulary of {words:,}, and was exported by wordlm {version}.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(FOLDER, trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)
log_probabilities = model(**tokenizer("the market fell", return_tensors="pt")).logits
```

The tokenizer puts `<eos>` before a text, and reads a line break as `<eos>`. Padding may be on either side. An unknown
word costs only `<unk>`, so perplexities compare only with those of models that have this vocabulary.

## Figures

{figures}

## Settings

{settings}
"""


def model_card(model: LanguageModel, description: Description, folder: Path) -> str:
    settings = {f"model.{key}": getattr(description.architecture, key) for key in _SHAPE}
    for section in ("layer_args", "head_args"):
        settings |= _numbers(getattr(description.architecture, section), f"model.{section}.")
    settings |= {f"data.{key}": getattr(description.data, key) for key in ("name", "tokenizer", "lowercase")}
    settings["data.language"] = language_code(description.data.language)
    figures = "None were saved with this model."
    run_folder = model_folder.run_of(folder)
    if run_folder is not None:
        run = read_run(run_folder)
        recipe = {key: value for key, value in run.settings.items() if key.startswith("model.") or key == "seed"}
        settings |= _numbers(recipe) | {key: recipe[key] for key in _NAMES_IN_A_RECIPE if key in recipe}
        if folder.resolve().parent == run_folder and run.status == "finished":  # a snapshot has other figures
            rows = [[name, f"{value:.6g}"] for name in _FIGURES if (value := run.figure(name)) is not None]
            method = f"wordlm measured these on {'each line alone' if description.data.by_line else 'running text'}."
            if description.data.answer_mark is not None:
                method += (
                    " Only the answers were scored. "
                    "Leave the answer marks out of any input, since the model never saw them."
                )
            for split, name in (("valid", "Validation"), ("test", "The test")):
                if (part := part_read(run.results, split)) is not None:
                    method += f" {name} read {part}."
            if OVERLAP in run.settings:
                method += (
                    " Training started from another model. "
                    f"Share of the held-out text that was also in the training text: {run.settings[OVERLAP]}."
                )
            if run.results.get("kept_first_weights"):
                method += " Training did not improve on that model, so these are its weights."
            figures = f"{method}\n\n{markdown_table(['Figure', 'Value'], rows)}"
    if has_added_unknown_word(model):
        figures += (
            "\n\nThe model was imported without `<unk>`, so it has no probability for a word outside its vocabulary."
        )
    return _CARD.format(
        parameters=sizes.count_weights(model),
        words=model.vocab_size,
        version=package.VERSION,
        figures=figures,
        settings=markdown_table(["Key", "Value"], list(settings.items())),
    )


def _numbers(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    return {prefix + key: value for key, value in values.items() if isinstance(value, int | float)}
