"""The APIs. Each turns its bodies into a `GenerationRequest`, and `Delta`s into its responses."""
