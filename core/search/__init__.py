"""The parts of token search and training: the loss, the evaluator, the strategies and their reports."""
