"""What any fitted model predicts, how good that is, and how analyses of its draws are pooled."""
