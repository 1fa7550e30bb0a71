"""Downloads from the Hugging Face Hub, with bounded timeouts and errors that name their cause."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

from hfi.common.errors import ModelError

# poll(2) takes milliseconds as a C int, so a timeout above 24 days raises OverflowError.
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60
_ACCESS_HINT = "check the name; a private or gated repository needs `hf auth login`"
_HINTS_BY_STATUS = {
    401: _ACCESS_HINT,
    403: "access is denied by the repository's gate, the token's scope or a proxy",
    404: "check the repository name and the revision",
    429: "rate limited: retry later, or raise the limit with `hf auth login`",
}


def download_file(
    repository: str, filenames: Sequence[str], revision: str | None
) -> tuple[str, Path]:
    """Return the name and cached path of the first of `filenames` that the repository has.

    A failed request does not tell whether that file exists, so the remaining names are then looked
    up in the local cache only. If none is cached, the error is that of the failed request.
    """
    _limit_timeouts()
    failure: tuple[str, Exception] | None = None
    for filename in filenames:
        try:
            path = hf_hub_download(
                repository, filename, revision=revision, local_files_only=failure is not None
            )
            return filename, Path(path)
        except Exception as error:  # HTTP, transport and Xet errors share no base class
            is_absent = isinstance(error, EntryNotFoundError) and not isinstance(
                error, LocalEntryNotFoundError
            )
            if failure is None and not is_absent:
                failure = filename, error
    location = f"{repository}@{revision}" if revision else repository
    if failure is None:
        raise ModelError(f"{location} has no {' or '.join(filenames)}")
    filename, cause = failure
    raise ModelError(
        f"cannot download {filename} from {location}: {_describe_error(cause)}"
    ) from cause


def _limit_timeouts() -> None:
    """These constants come from the environment, and override `hf_hub_download`'s arguments."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _MAX_TIMEOUT_SECONDS))


def _describe_error(error: BaseException) -> str:
    """huggingface_hub reports most failures as a connection problem, with the cause chained."""
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__
    if not isinstance(error, HfHubHTTPError):
        return f"{type(error).__name__}: {error}"
    response = error.response
    hint = "server error: retry later" if response.status_code >= 500 else None
    hint = _HINTS_BY_STATUS.get(response.status_code, hint)
    details = "; ".join(filter(None, [error.server_message, hint]))
    return f"HTTP {response.status_code} from {response.url.host}" + f" ({details})" * bool(details)
