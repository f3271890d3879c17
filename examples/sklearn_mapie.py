"""Turn `FlowClassifier`'s probabilities into sets that hold the true class 90% of the time."""

from mapie.classification import SplitConformalClassifier
from mapie.metrics.classification import classification_coverage_score
from mapie.utils import train_conformalize_test_split
from sklearn.datasets import load_digits

from fastflow import FlowClassifier

X_train, X_held, X_test, y_train, y_held, y_test = train_conformalize_test_split(
    *load_digits(return_X_y=True),
    train_size=0.4,
    conformalize_size=0.3,
    test_size=0.3,
    random_state=0,
)
flow = FlowClassifier(max_iter=50, n=16)  # so few for a quick example
conformal = SplitConformalClassifier(flow, confidence_level=0.9, prefit=False)
_, sets = conformal.fit(X_train, y_train).conformalize(X_held, y_held).predict_set(X_test)
coverage = classification_coverage_score(y_test, sets)[0]
print(f"coverage {coverage:.1%}, with {sets.sum(axis=1).mean():.2f} classes in a set")
