"""The dialect of Megatron-LM's text generation server, in the OpenGPTX variant."""
