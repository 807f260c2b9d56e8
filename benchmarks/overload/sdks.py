"""Four SDKs, each with its own default retries, aimed at the dependency."""

from collections.abc import Callable
from typing import Any

NAMES = ("openai", "anthropic", "stripe", "boto3")


def clients(url: str) -> dict[str, Callable[[str], object]]:
    """Return a call for each. It takes the visit's number, and puts it where the host sees it."""
    import anthropic
    import boto3
    import botocore.config
    import openai
    import stripe

    chat = openai.OpenAI(api_key="key", base_url=url).chat.completions
    messages = anthropic.Anthropic(api_key="key", base_url=url).messages
    customers = stripe.StripeClient("key", base_addresses={"api": url}).v1.customers
    s3 = boto3.client(
        "s3",
        endpoint_url=url,
        region_name="us-east-1",
        aws_access_key_id="key",
        aws_secret_access_key="key",
        config=botocore.config.Config(s3={"addressing_style": "path"}),
    )
    prompt: Any = {"model": "a", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    return {
        "openai": lambda visit: chat.create(**prompt, extra_headers={"Visit": visit}),
        "anthropic": lambda visit: messages.create(**prompt, extra_headers={"Visit": visit}),
        "stripe": lambda visit: customers.create(options={"headers": {"Visit": visit}}),
        "boto3": lambda visit: s3.head_object(Bucket="visit", Key=visit),
    }
