"""The terms of the copula model. Each is a frozen dataclass whose fields are its priors."""
