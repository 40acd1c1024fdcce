"""Lightning callbacks, one concern each. They read what `lm.training.LanguageModelModule` exposes."""
