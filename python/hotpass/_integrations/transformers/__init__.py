"""Support for models of Hugging Face transformers."""
