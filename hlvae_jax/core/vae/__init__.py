"""The variational autoencoder (Eq. 7 to 9): its model, its training and its inference methods."""
