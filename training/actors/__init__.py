"""Ape-X (Horgan et al. 2018): many actors on Ray play, and one learner learns from all of them."""
