"""The models that `Classifier.fit` offers, and how each is trained."""
