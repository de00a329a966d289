"""Sweeps: plan, run and compare many training runs from one command."""
