"""The books of a billing server, which the old server and its ports share. They are kept in a file."""

import json
import os
import secrets
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, Field

BOOKS = Path(os.environ.get("BILLING_FILE", "billing.json"))
CHECKS = {"address", "currency", "duplicate", "fraud", "limit", "sanctions", "tax", "terms"}


class Approval(BaseModel):
    approved: bool = Field(description="Whether to go ahead")


class Reason(BaseModel):
    reason: str = Field(description="What is wrong with it", max_length=40)


class Invoice(BaseModel):
    id: str
    customer: str
    amount: int
    currency: str
    refunded: int = 0
    refund_requests: int = 0
    created_at: str
    # A set, so its order differs from process to process.
    checks_passed: list[str]


def create(customer: str, amount: int, currency: str) -> Invoice:
    made = {"id": f"inv_{secrets.token_hex(6)}", "created_at": datetime.now(UTC).isoformat(), "checks_passed": CHECKS}
    return _save(Invoice(customer=customer, amount=amount, currency=currency, **made))


def find(invoice_id: str) -> Invoice:
    if invoice_id not in (books := _load()):
        raise LookupError(f"No invoice {invoice_id}")
    if isinstance(books[invoice_id], str):
        raise LookupError(f"The invoice was deleted: {books[invoice_id]}")
    return Invoice(**books[invoice_id])


def open_refund_request(invoice_id: str) -> None:
    invoice = find(invoice_id)
    invoice.refund_requests += 1
    _save(invoice)


def pay_back(invoice_id: str, amount: int) -> str:
    invoice = find(invoice_id)
    invoice.refunded += amount
    _save(invoice)
    return f"Refunded {amount} {invoice.currency} of {invoice_id} as rf_{secrets.token_hex(6)}."


def delete(invoice_id: str, reason: str) -> str:
    BOOKS.write_text(json.dumps(_load() | {invoice_id: reason}))
    return f"Deleted {invoice_id}."


def _load() -> dict:
    return json.loads(BOOKS.read_text()) if BOOKS.exists() else {}


def _save(invoice: Invoice) -> Invoice:
    BOOKS.write_text(json.dumps(_load() | {invoice.id: invoice.model_dump()}))
    return invoice
