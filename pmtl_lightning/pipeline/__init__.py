"""The orchestrator: what to run, where its results go, and a file for each kind of stage."""
