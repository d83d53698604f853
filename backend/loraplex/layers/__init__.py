"""The parts that models are built from. Each applies the step's adapters to its own rows."""
