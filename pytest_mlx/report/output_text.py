"""A finding on outputs, in words."""

from pytest_mlx.results.records import Finding

# By a finding's `why`, or else its status. {0} is a path within the output, or an error.
_SENTENCES = {
    "same": "the output is the same within rounding: {error}",
    "changed": "the output changed: {error}",
    "tokens": "the output changed: integers or text part at {0}",
    "other_parts": "the output changed: {0} has another shape, or is on one side only",
    "broken": "the output is broken: {0} has a NaN or an infinity that the base's lacks",
    "absent": "no output was compared: the function returns and updates no array, number or text",
    "unreadable": "outputs were not compared: one cannot be read: {0}",
    "own_code": "outputs were not compared: they differ, but the benchmark's own code was edited",
    "other_inputs": "outputs were not compared: the two sides' inputs or random weights differ, first in {0}",
    "unrepeatable": "outputs were not compared: the base disagrees with itself at {0}, as with data that no "
    "seed reaches",
    "other_state": "the state was not compared: the base updates {0}, and the change does not, or in another "
    "shape",
}
_ALLOWING = (
    '\nSo compare() gives no speedup. If this is intended, set the option output_tolerance, such as "10%", '
    "or None to leave outputs unchecked."
)


def describe_output(finding: Finding) -> str:
    path, module, *_ = *finding.details, "", ""
    error = f"relative RMS error {finding.now or 0:.2g} at {path} (tolerance {finding.tolerance or 0:.2g})"
    text = _SENTENCES.get(finding.why or finding.status, "").format(path, error=error)
    if module:
        text += f"\nthe first module that differs is {module}"
    return text + _ALLOWING if finding.metric == "agreement" and finding.fails else text
