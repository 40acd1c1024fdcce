"""Where the names of earlier releases are now."""

# A released module, and the module that it has become.
MODULES: dict[str, str] = {
    "lm.atomic": "lm.system.atomic",
    "lm.errors": "lm.system.errors",
    "lm.hardware": "lm.system.hardware",
    "lm.memory": "lm.system.memory",
    "lm.schema": "lm.system.schema",
    "lm.rnn.native": "lm.kernels",
    "lm.rnn.native.abi": "lm.kernels.abi",
    "lm.rnn.native.buffers": "lm.kernels.buffers",
    "lm.rnn.native.build": "lm.kernels.build",
    "lm.rnn.native.cxx": "lm.kernels.cxx",
    "lm.rnn.native.library": "lm.kernels.library",
    "lm.rnn.native.nvcc": "lm.kernels.nvcc",
    "lm.rnn.native.recurrence": "lm.compat.recurrence",
    "lm.perplexity": "lm.model.perplexity",
    "lm.model_folder": "lm.runs.model_folder",
    "lm.results": "lm.runs.results",
    "lm.compare": "lm.runs.compare",
    "lm.tables": "lm.runs.tables",
    "lm.training.folder": "lm.runs.folder",
    "lm.training.checkpoints": "lm.runs.checkpoints",
    "lm.training.arguments": "lm.launch.arguments",
    "lm.training.entry": "lm.launch.entry",
    "lm.training.prepare": "lm.launch.prepare",
    "lm.training.processes": "lm.launch.processes",
    "lm.training.run": "lm.launch.run",
    "lm.training.trainer_options": "lm.launch.trainer_options",
    "lm.training.pacing": "lm.launch.pacing",
    "lm.training.continuing": "lm.launch.resuming",
    "lm.training.companion": "lm.launch.worker",
    "lm.training.first_use": "lm.launch.gpu_check",
}

# A module of today, the names that it has lost, and each one's place as MODULE:NAME.
NAMES: dict[str, dict[str, str]] = {
    "lm.data.reading": {"read_lines": "lm.compat.functions:read_lines"},
    "lm.inference.generate": {"as_text": "lm.compat.functions:as_text", "spaced": "lm.data.splitters.base:spaced"},
    "lm.kernels.nvcc": {"find_nvcc": "lm.compat.functions:find_nvcc"},
    "lm.kernels.build": {"Recipe": "lm.kernels.build:BuildPlan"},
    "lm.launch.arguments": {"conf_folder": "lm.runs.settings:conf_folder"},
    "lm.launch.entry": {"SweepSummary": "lm.launch.sweep_summary:SweepSummary"},
    "lm.launch.pacing": {
        "Interrupted": "lm.launch.signals:Interrupted",
        "Pacing": "lm.compat.training:Pacing",
        "Saving": "lm.compat.training:Saving",
    },
    "lm.launch.processes": {"companions": "lm.launch.processes:worker_processes"},
    "lm.launch.resuming": {"saved_settings": "lm.runs.settings:saved_settings"},
    "lm.training.module": {
        "Training": "lm.compat.training:Training",
        "VALIDATION_STREAMS": "lm.training.loaders:VALIDATION_STREAMS",
    },
    "lm.training.objective": {"initial_model": "lm.training.initialisation:initial_model"},
    "lm.training.schedule": {"Progress": "lm.training.schedule:TrainingProgress"},
    "lm.kernels": {"recurrence": "lm.compat.recurrence"},
    "lm.rnn.checks": {"check_tensor": "lm.kernels.checks:check_tensor"},
    "lm.rnn.backends.unrolled": {
        "FUNCTIONS": "lm.rnn.activations:ACTIVATIONS",
        "hard_sigmoid": "lm.rnn.activations:hard_sigmoid",
        "step": "lm.compat.cells:step",
    },
    "lm.rnn.base": {"Recurrent": "lm.rnn.base:RecurrentBase"},
    "lm.rnn.spec": {
        "Cell": "lm.compat.cells:Cell",
        "BackendError": "lm.system.errors:BackendError",
        "CELLS": "lm.compat.cells:CELLS",
        "ACTIVATIONS": "lm.compat.cells:ACTIVATIONS",
        "GATES": "lm.compat.cells:GATES",
    },
    "lm.runs.checkpoints": {"AtomicCheckpointIO": "lm.launch.checkpoint_io:AtomicCheckpointIO"},
}

# A class of today as MODULE:CLASS, the attributes that it has lost, and for each the MODULE:FUNCTION that reads it.
ATTRIBUTES: dict[str, dict[str, str]] = {
    "lm.inference.trained:TrainedModel": {
        "encode": "lm.compat.trained:encode_of",
        "split_ids": "lm.compat.trained:split_ids_of",
    },
    "lm.rnn.definition:DefinedCell": {
        "kind": "lm.compat.cells:kind_of",
        "gate_activation": "lm.compat.cells:gate_activation_of",
        "cell_activation": "lm.compat.cells:cell_activation_of",
    },
    "lm.training.module:LanguageModelModule": {
        "options": "lm.compat.training:options_of",
        "record": "lm.compat.training:record_of",
        "settle": "lm.compat.training:settle_of",
        "total": "lm.compat.training:total_of",
    },
}

# A module of today, and the module that registers the operators which it once did.
OPERATORS: dict[str, str] = {"lm.rnn": "lm.compat.recurrence"}
