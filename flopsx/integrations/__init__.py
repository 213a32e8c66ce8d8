"""Callbacks for the trainers of Transformers and Lightning, and DeepSpeed's profiler interface."""
