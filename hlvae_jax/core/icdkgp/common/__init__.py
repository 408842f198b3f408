"""What both ICDKGP models use: the linear terms, the subject process, the ELBO and its trainer."""
