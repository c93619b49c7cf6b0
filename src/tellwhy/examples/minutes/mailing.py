"""Send a mail through `TELLWHY_SMTP`, such as smtp://user:password@host:587, or else save it."""

import os
import re
import smtplib
import ssl
from contextlib import closing
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tellwhy import ToolError, tool

ADDRESS = re.compile(r"[\w.+'-]{1,64}@[a-z\d-]+(\.[a-z\d-]+)*", re.ASCII | re.IGNORECASE)


@tool(timeout=120)
def send_mail(to: str, subject: str, body: str, idempotency_key: str) -> str:
    """Send one plain-text mail."""
    if not ADDRESS.fullmatch(to):
        raise ToolError(f"{to!r} is not one mail address.")
    message = EmailMessage(SMTP.clone(cte_type="7bit"))
    message["From"] = os.environ.get("TELLWHY_MAIL_FROM") or "minutes@localhost"
    message["To"] = to
    # A line break would begin another header, and =?...?= can spell one.
    message["Subject"] = " ".join(subject.replace("=?", "= ?").split())
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = f"<{idempotency_key}@tellwhy.invalid>"
    message.set_content(body)
    if not (server := os.environ.get("TELLWHY_SMTP", "").strip()):
        file = Path("outbox", f"{idempotency_key}.eml")
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(message.as_bytes())
        return f"saved as {file}, and not sent, as TELLWHY_SMTP is not set"
    with closing(connect(server)) as smtp:
        try:
            smtp.send_message(message)
        except (smtplib.SMTPResponseException, smtplib.SMTPRecipientsRefused) as error:
            raise ToolError(f"The server refused it: {error}") from None
    return "sent"


def connect(server: str) -> smtplib.SMTP:
    """Connect and log in. Nothing has been sent yet, so any failure is safe to try again."""
    url = urlsplit(server if "://" in server else f"smtp://{server}")
    tls = ssl.create_default_context()
    host = url.hostname or ""
    try:
        if url.scheme == "smtps":
            smtp: smtplib.SMTP = smtplib.SMTP_SSL(host, url.port or 465, timeout=30, context=tls)
        else:
            smtp = smtplib.SMTP(host, url.port or 25, timeout=30)
            smtp.ehlo()
            # A password crosses no network in the clear.
            if smtp.has_extn("starttls") or (
                url.username and host not in ("localhost", "127.0.0.1")
            ):
                smtp.starttls(context=tls)
        if url.username:
            smtp.login(unquote(url.username), unquote(url.password or ""))
    except (ValueError, smtplib.SMTPAuthenticationError, smtplib.SMTPNotSupportedError) as error:
        problem = f"The mail server cannot be used ({type(error).__name__}). Check TELLWHY_SMTP."
        raise ToolError(problem, needs_person=True) from None
    except OSError as error:
        raise ToolError(f"Cannot reach the mail server: {error}", retryable=True) from None
    return smtp
