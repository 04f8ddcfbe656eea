"""What a call cost, by the list prices that `genai-prices` ships with. Nothing is fetched."""

from dataclasses import replace

from shepherd.trace.outcomes import Reply


def priced(reply: Reply, model: str, url: str, *, long_lived: bool = False) -> Reply:
    """A reply with its cost and its model's `context_window`, if the list has the provider at `url` and that model."""
    import genai_prices

    used = reply.usage
    counts = {
        "input_tokens": used.input_tokens,
        "cache_read_tokens": used.cached_tokens,
        "output_tokens": used.output_tokens,
    }
    known = None not in counts.values()
    counts |= dict.fromkeys(["cache_write_tokens", *["cache_write_1h_tokens"] * long_lived], used.cache_write_tokens or 0)
    try:
        price = genai_prices.calc_price(genai_prices.Usage(**counts if known else {}), model, provider_api_url=url)
    except (LookupError, ValueError):
        return reply
    window = {"context_window": price.model.context_window} if price.model.context_window else {}
    return replace(
        reply, usage=replace(used, cost=float(price.total_price) if known else None), details=reply.details | window
    )
