"""How other programs spell RWKV's end of text and its chat form."""

BYTE_KINDS = ("world", "bytes")  # tokenizers that take the longest run of bytes that is a token
# Other programs find this spelling in prompts, so the usual <s> would change those with HTML.
END_OF_TEXT = "<|rwkv_tokenizer_end_of_text|>"

# The twin of chat.rwkv_form. Without Jinja, llama.cpp knows the form by the name in the first line.
CHAT_TEMPLATE = r"""{#- rwkv-world -#}
{%- if tools -%}
    {{- 'System: Tools: ' + (tools | tojson) + '\n\n' -}}
{%- endif -%}
{%- for message in messages -%}
    {%- set turn = namespace(parts=[], lines=[]) -%}
    {%- if (message.reasoning_content or '') | trim -%}
        {%- set turn.parts = ['<think>\n' + (message.reasoning_content | trim) + '\n</think>'] -%}
    {%- endif -%}
    {%- if (message.content or '') | trim -%}
        {%- set turn.parts = turn.parts + [message.content | trim] -%}
    {%- endif -%}
    {%- for call in message.tool_calls or [] -%}
        {%- set named = {'name': call.function.name, 'arguments': call.function.arguments} -%}
        {%- set text = '<tool_call>\n' + (named | tojson) + '\n</tool_call>' -%}
        {%- set turn.parts = turn.parts + [text] -%}
    {%- endfor -%}
    {%- for line in (turn.parts | join('\n')).split('\n') -%}
        {%- if message.role == 'assistant' or line | trim -%}
            {%- set turn.lines = turn.lines + [line] -%}
        {%- endif -%}
    {%- endfor -%}
    {{- (message.role | capitalize) + ': ' + (turn.lines | join('\n')) + '\n\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- 'Assistant:' -}}
{%- endif -%}"""
