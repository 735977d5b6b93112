"""Jobs done through other libraries, each with any scikit-learn covariance estimator."""

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

GENES = 200
CHANNELS, TIMES, TRIALS, SESSIONS = 32, 128, 60, 5


def most_varying(genes):
    return genes[:, np.argsort(-genes.var(axis=0))[:GENES]]


def drawn(genes):
    return np.random.default_rng(0).choice(genes, GENES, replace=False, axis=1)


def discriminant_accuracy(estimator, kind, X, classes, repeats=3):
    """The share of held-out rows that "LDA" or "QDA" gets right, over five folds."""
    if kind == "LDA":
        model = LinearDiscriminantAnalysis(solver="lsqr", covariance_estimator=estimator)
    else:
        model = QuadraticDiscriminantAnalysis(solver="eigen", covariance_estimator=estimator)
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=repeats, random_state=0)
    return cross_val_score(model, X, classes, cv=folds, error_score="raise").mean()


def split_half_reliability(estimator, scan):
    """How well nilearn's partial correlations agree between the two halves of a scan."""
    from nilearn.connectome import ConnectivityMeasure

    measure = ConnectivityMeasure(
        estimator, kind="partial correlation", vectorize=True, discard_diagonal=True
    )
    return np.corrcoef(measure.fit_transform(np.array_split(scan, 2)))[0, 1]


def simulated_eeg(df=np.inf, seed=0):
    """Trials by times by channels, in volts, and their classes.

    Sources of falling strength follow Student's t law, and are mixed at random. Each class makes
    one source of middling strength half as large again. The mean over channels is taken out, as
    by an average reference, so that every trial's covariance is singular.
    """
    rng, shape = np.random.default_rng(seed), (TRIALS, TIMES, CHANNELS)
    classes = np.arange(TRIALS) % 2
    sources = rng.standard_normal(shape) if df == np.inf else rng.standard_t(df, shape)
    sources /= np.arange(1, CHANNELS + 1)
    sources[np.arange(TRIALS), :, 4 + classes] *= 1.5
    signals = 1e-5 * sources @ rng.standard_normal((CHANNELS, CHANNELS))
    return signals - signals.mean(axis=2, keepdims=True), classes


def _spectral_map(function, matrices):
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * function(values)[..., None, :]) @ vectors.mT


def _logarithms(matrices, centre):
    """The matrices' logarithms, in the frame in which ``centre`` is the identity."""
    whitener = _spectral_map(lambda values: values**-0.5, centre)
    return _spectral_map(np.log, whitener @ matrices @ whitener)


def riemannian_mean(matrices, steps=10):
    mean = matrices.mean(axis=0)
    for _ in range(steps):
        root = _spectral_map(np.sqrt, mean)
        mean = root @ _spectral_map(np.exp, _logarithms(matrices, mean).mean(axis=0)) @ root
    return mean


def nearest_mean_accuracy(estimator, trials, classes):
    """Give each trial the class of the nearest mean of the other half, in the affine metric."""
    matrices = np.array([estimator.fit(trial).covariance_ for trial in trials], float)
    is_early, right = np.arange(len(trials)) < len(trials) // 2, 0
    for is_seen in (is_early, ~is_early):
        means = [riemannian_mean(matrices[is_seen & (classes == c)]) for c in (0, 1)]
        distances = [np.linalg.norm(_logarithms(matrices[~is_seen], m), axis=(1, 2)) for m in means]
        right += np.sum(np.argmin(distances, axis=0) == classes[~is_seen])
    return right / len(trials)


def eeg_accuracy(estimator, df, dtype):
    """The mean over simulated sessions, since one trial moves a session's accuracy by 0.017."""
    sessions = (simulated_eeg(df, seed) for seed in range(SESSIONS))
    return np.mean([nearest_mean_accuracy(estimator, X.astype(dtype), y) for X, y in sessions])
