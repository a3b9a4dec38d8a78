"""The tables of SGLang's default LoRA back end, `csgmv`, which cuts each adapter's tokens into chunks."""
