"""What users of transformers do with an export. It runs as a program, which cannot import wordlm.

Its arguments are two exports with one folder name: a Transformer of pieces, and a trained LSTM of words.
"""

import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
    pipeline,
)

LINES = ["the cat sees\n", "the dog likes a cat today\n", "a dog\n", "the fish finds a dog\n"] * 2


def load(folder, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder, trust_remote_code=True, **options)


def encoded(folder, text="the cat sees"):
    return load(folder, AutoTokenizer)(text, return_tensors="pt")


def fine_tuned(folder, lines, **arguments):
    tokenizer = load(folder, AutoTokenizer)
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    examples = [tokenizer(line) for line in lines]
    trainer = Trainer(
        load(folder),
        TrainingArguments("scratch", **quiet, **arguments),
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        examples,
        examples,
        processing_class=tokenizer,
    )
    return trainer, trainer.train().training_loss


def two_exports_of_one_name_stay_apart(first, second):
    models = [load(first), load(second)]
    logits = [model(**encoded(folder)).logits for model, folder in zip(models, (first, second), strict=True)]
    models[0].save_pretrained("saved")
    assert_close(load("saved")(**encoded(first)).logits, logits[0])
    assert_close(load(second)(**encoded(second)).logits, logits[1])


def accumulation_changes_nothing_and_fixed_tensors_stay(folder):
    one_step = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    whole, whole_loss = fine_tuned(folder, LINES, **one_step, per_device_train_batch_size=8)
    parts, loss = fine_tuned(folder, LINES, **one_step, per_device_train_batch_size=2, gradient_accumulation_steps=4)
    assert loss == pytest.approx(whole_loss, rel=1e-5)
    assert_close(parts.model.state_dict(), whole.model.state_dict(), rtol=1e-4, atol=1e-5)
    before = load(folder).state_dict()
    unmoved = {name for name, value in whole.model.state_dict().items() if torch.equal(value, before[name])}
    assert unmoved and all(name.endswith(("turns", "slopes")) for name in unmoved), unmoved


def label_smoothing_shifts_the_labels(folder):
    batch = load(folder, AutoTokenizer)(LINES, padding=True, return_tensors="pt")
    plain = load(folder)(**batch, labels=batch.input_ids).loss.item()
    assert fine_tuned(folder, LINES, max_steps=1, label_smoothing_factor=1e-6)[1] == pytest.approx(plain, rel=1e-3)


def the_vocabulary_keeps_its_size(folder):
    model = load(folder)
    model.resize_token_embeddings(model.config.vocab_size)
    with pytest.raises(ValueError, match="vocabulary is fixed"):
        model.resize_token_embeddings(model.config.vocab_size + 1)
    assert len(model(**encoded(folder))) == 2, "it gives the logits and the state"


def a_tuned_model_ends_its_lines(folder):
    trainer, _ = fine_tuned(folder, ["the cat sees\n", "the dog likes a\n"] * 4, max_steps=40, learning_rate=0.03)
    assert trainer.predict(trainer.eval_dataset).predictions.ndim == 3
    trainer.save_model("tuned")
    assert load("tuned").generate(**encoded("tuned"), max_new_tokens=5)[0, 4:].tolist() == [0]
    generator = pipeline("text-generation", "tuned", trust_remote_code=True, device="cpu")
    assert generator("the dog", do_sample=False)[0]["generated_text"].split(" ")[:4] == ["the", "dog", "likes", "a"]


def decoding_gives_a_line_or_what_continues_one(folder):
    tokenizer = load(folder, AutoTokenizer)
    start, whole = tokenizer("the cat").input_ids, tokenizer("the cat sees").input_ids
    assert tokenizer.decode(whole, skip_special_tokens=True) == "the cat sees"
    assert tokenizer.decode(whole[len(start) :], skip_special_tokens=True) == " sees"


def padding_is_never_predicted(folder):
    tokenizer, model = load(folder, AutoTokenizer), load(folder)
    assert tokenizer.pad_token_id == len(tokenizer) - 1 == model.config.pad_token_id
    assert model(**encoded(folder)).logits.softmax(2)[..., tokenizer.pad_token_id].max() == 0
    losses = []
    for side in ("left", "right"):
        batch = tokenizer(LINES, padding=True, padding_side=side, return_tensors="pt")
        losses.append(model(batch.input_ids, labels=batch.input_ids).loss)
    assert_close(*losses)


def hidden_states_come_however_they_are_asked_for(folder):
    given, model = encoded(folder), load(folder)
    states = model(**given, output_hidden_states=True).hidden_states
    assert len(states) == model.config.num_hidden_layers + 1
    assert_close(states[0], model.get_input_embeddings()(given.input_ids))
    assert_close(load(folder, AutoModel, output_hidden_states=True)(**given).hidden_states, states)
    generated = model.generate(**given, max_new_tokens=2, output_hidden_states=True, return_dict_in_generate=True)
    assert_close(generated.hidden_states[0], states)
    assert_close(model(inputs_embeds=states[0], return_dict=False)[0], model(**given).logits)


def a_model_from_the_configuration_is_a_new_one(folder):
    new = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(folder, trust_remote_code=True), trust_remote_code=True
    )
    ids = encoded(folder).input_ids
    assert new(ids, labels=ids).loss.exp().item() == pytest.approx(new.config.vocab_size, rel=0.5)
    assert_close(dict(new.named_buffers()), dict(load(folder).named_buffers()))
    assert 0.09 < new.get_input_embeddings().weight[:-1].abs().max() < 0.101
    assert all(not weight.any() for name, weight in new.named_parameters() if name.endswith("mlp_down_weight"))


def generation_goes_on_from_its_cache(folder):
    model = load(folder)
    options = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True}
    whole = model.generate(**encoded(folder), max_new_tokens=6, **options)
    half = model.generate(**encoded(folder), max_new_tokens=3, **options)
    name = "cache" if "cache" in half else "past_key_values"
    cache = {name: half[name]}
    assert_close(model.generate(half.sequences, max_new_tokens=3, **cache, **options).sequences, whole.sequences)


if __name__ == "__main__":
    sys.modules["lm"] = None
    transformer, lstm = sys.argv[1:]
    two_exports_of_one_name_stay_apart(transformer, lstm)
    accumulation_changes_nothing_and_fixed_tensors_stay(transformer)
    a_tuned_model_ends_its_lines(lstm)
    label_smoothing_shifts_the_labels(lstm)
    the_vocabulary_keeps_its_size(lstm)
    for export in (transformer, lstm):
        decoding_gives_a_line_or_what_continues_one(export)
        padding_is_never_predicted(export)
        hidden_states_come_however_they_are_asked_for(export)
        a_model_from_the_configuration_is_a_new_one(export)
        generation_goes_on_from_its_cache(export)
