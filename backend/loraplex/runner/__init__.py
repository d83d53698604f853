"""Runs a scheduled batch on one device: tensors, launch, collect, and replays."""
