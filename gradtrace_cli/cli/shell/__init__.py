"""`gradtrace shell`: reads one command after another, and answers each from the same run."""
